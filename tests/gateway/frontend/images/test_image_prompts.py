"""Where images stand in a prompt, and what is refused by name."""

import pytest

from tailrace_gateway.apis.anthropic.requests import MessagesBody
from tailrace_gateway.apis.responses.stored_images import with_images
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.balancer import prefix_hashes
from tailrace_shared.errors import RequestError, StartupError, UnavailableError
from tailrace_shared.events import next_copy
from tailrace_shared.fleet import shortfall
from tailrace_shared.v1.events_pb2 import ModelCard
from tests.support import vision
from tests.support.checkpoints import find
from tests.support.frontends import SilentBus, make_call, make_frontend
from tests.support.image_cores import image_frontend
from tests.support.vision import data_url, image_part, picture, question

SMALL = picture(0, (16, 16))  # It takes four tokens.
WRITTEN = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"


@pytest.fixture(scope="module")
def frontend(qwen):
    return image_frontend(qwen)


async def request_for(frontend, messages, **fields):
    [request] = (await make_call(frontend, messages=messages, **fields)).requests
    return request


def text_of(frontend, request):
    return frontend.catalog.models[0].tokenizer.decode(request.prompt)


async def test_an_image_keeps_its_place_in_any_role(frontend):
    call = {"id": "a", "function": {"name": "shoot", "arguments": "{}"}}
    images = [picture(seed, (16, 16)) for seed in range(3)]
    messages = [
        {"role": "developer", "content": [image_part(images[0]), "Logo."]},
        {"role": "user", "content": ["One", image_part(images[1]), "two"]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ["Shot:", image_part(images[2])]},
    ]
    request = await request_for(frontend, messages)
    text = text_of(frontend, request)
    assert f"system\n{WRITTEN}Logo." in text
    assert f"user\nOne{WRITTEN}two<end>" in text
    assert f"Shot:{WRITTEN}" in text
    assert [each.data for each in request.images] == list(map(vision.file_of, images))


async def test_a_tool_result_of_the_messages_api_may_be_a_screenshot(frontend):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(SMALL).split(",")[1]}
    call = {"type": "tool_use", "id": "a", "name": "shoot", "input": {}}
    shot = {"type": "image", "source": source}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [shot]}
    turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
    body = {"max_tokens": 1, "messages": [{"role": a, "content": b} for a, b in turns]}
    with await frontend.open(MessagesBody.parse(body).to_request(), Caller()) as stream:
        assert WRITTEN in text_of(frontend, stream.call.requests[0])
    source["data"] = "AAAA"
    with pytest.raises(RequestError, match=r"^messages\.2\.content\.0\.content\.0: the image"):
        await frontend.open(MessagesBody.parse(body).to_request(), Caller())


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "gemma4", "idefics3"])
async def test_a_placeholder_that_was_typed_stays_text(tmp_path, name):
    frontend = image_frontend(vision.save(tmp_path, name))
    typed = "".join(vision.VISION_FAMILIES[name].kind.tokens.values()) * 2
    plain = await request_for(frontend, question(SMALL))
    request = await request_for(frontend, question(SMALL, text=typed))
    assert request.images == plain.images
    assert typed in text_of(frontend, request).replace("\u200b", "")
    assert not (await request_for(frontend, question(text=typed))).images

    placeholder = frontend.catalog.models[0].images.layout.placeholder
    halves = [image_part(SMALL), placeholder[:3], placeholder[3:]]
    with pytest.raises(RequestError, match="once for each of its 1 images, not 2 times"):
        await request_for(frontend, [{"role": "user", "content": halves}])


@pytest.mark.parametrize("side", ["left", "right"])
async def test_truncation_keeps_an_image_whole_or_drops_it(frontend, side):
    messages = question(SMALL, picture(1, (16, 16)))
    whole = await request_for(frontend, messages)
    image_token = whole.prompt[whole.images[0].spans[0].start]
    counts = set()
    for length in range(1, len(whole.prompt) + 1):
        cut = {"truncate_prompt_tokens": length, "truncation_side": side}
        request = await request_for(frontend, messages, **cut)
        assert length - 4 <= len(request.prompt) <= length
        spans = [span for image in request.images for span in image.spans]
        covered = [each for span in spans for each in range(span.start, span.start + span.length)]
        assert covered == [at for at, token in enumerate(request.prompt) if token == image_token]
        assert len(covered) == 4 * len(request.images)
        counts.add(len(request.images))
    assert counts == {0, 1, 2}


async def test_low_detail_and_the_flag_and_the_request_each_set_the_size(qwen):
    async def num_tokens(frontend, detail=None, **fields):
        messages = [
            {"role": "user", "content": [image_part(picture(0, (640, 640)), detail=detail)]}
        ]
        [image] = (await request_for(frontend, messages, **fields)).images
        return image.spans[0].length

    flagged = image_frontend(qwen, context=9000, mm_processor_kwargs='{"max_pixels": 1000000}')
    assert await num_tokens(flagged, "high") == 80 * 80
    assert await num_tokens(flagged, "low") == 64 * 64
    assert await num_tokens(flagged, mm_processor_kwargs={"max_pixels": 256}) == 4
    with pytest.raises(RequestError, match="fps is not supported: this model takes only min_pix"):
        await num_tokens(flagged, mm_processor_kwargs={"fps": 2})
    with pytest.raises(StartupError, match=r"^--mm-processor-kwargs: max_pixels is not supported"):
        image_frontend(qwen, mm_processor_kwargs='{"max_pixels": 0}')
    with pytest.raises(StartupError, match="--limit-mm-per-prompt takes counts"):
        image_frontend(qwen, limit_mm_per_prompt='{"images": 1}')


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "not 'video_url'"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "not 'input_audio'"),
        ({"type": "audio_url", "audio_url": {"url": "data:,"}}, "not 'audio_url'"),
        ({"type": "image_embeds", "image_embeds": ""}, "not 'image_embeds'"),
        ({"type": "input_image", "file_id": "a"}, "file_id is not supported"),
        ({"type": "image_url", "image_url": {}}, "needs its image_url"),
        ({"type": "image_url", "image_url": {"url": 5}}, "by its URL, not as int"),
        ({"type": "image_url", "image_url": {"url": "", "detail": "tiny"}}, "detail must be"),
    ],
)
async def test_other_parts_are_refused_by_name(frontend, part, message):
    with pytest.raises(RequestError, match=message):
        await request_for(frontend, [{"role": "user", "content": [part]}])


async def test_a_model_without_a_tower_says_why(tiny, qwen):
    without_feature = make_frontend(load_model(find(qwen), FrontendSettings()), SilentBus())
    for frontend, reason in [
        (image_frontend(tiny), "it reads only text"),
        (image_frontend(qwen, language_model_only=True), "--language-model-only"),
        (image_frontend(qwen, limit_mm_per_prompt='{"image": 0}'), "--limit-mm-per-prompt"),
        (without_feature, "its engines run without its vision tower"),
    ]:
        with pytest.raises(RequestError, match=f"takes no images, because .*{reason}") as caught:
            await request_for(frontend, question(SMALL))
        assert caught.value.status == 400
        assert (await request_for(frontend, question())).version == 1


async def test_a_record_from_kafka_waits_for_an_engine_with_a_tower(qwen):
    frontend = make_frontend(load_model(find(qwen), FrontendSettings()), SilentBus())
    with pytest.raises(UnavailableError, match="vision tower"):
        await make_call(frontend, "kafka", messages=question(SMALL))


async def test_the_router_tells_images_apart_and_a_copy_keeps_its_version(frontend):
    first, again, other = [
        await request_for(frontend, question(picture(seed), text=text))
        for seed, text in [(0, "Who?"), (0, "Why?"), (1, "Who?")]
    ]
    assert first.prompt == other.prompt
    assert prefix_hashes(first)[:2] == prefix_hashes(again)[:2]
    assert not set(prefix_hashes(first)) & set(prefix_hashes(other))
    assert next_copy(first, handovers=0, fingerprint="").version == 3
    card = ModelCard(max_model_len=512, features=["continuation"])
    assert shortfall(first, card, "") == "the model's vision tower"


async def test_a_stored_image_is_resized_again_only_for_another_model(frontend, tmp_path):
    call = await make_call(frontend, messages=question(picture(0), picture(1)))
    parts = [{"type": "stored_image", "index": index} for index in (1, 7, 0)]
    messages = with_images([{"role": "user", "content": parts}], call)
    again = await request_for(frontend, messages, mm_processor_kwargs={"max_pixels": 256})
    digests = [each.digest for each in call.requests[0].images]
    assert [each.digest for each in again.images] == digests[::-1]
    other = await request_for(image_frontend(vision.save(tmp_path, "gemma3")), messages)
    assert [each.resizes[-1].width for each in other.images] == [48, 48]
