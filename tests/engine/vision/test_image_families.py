"""Each family that reads images gives Transformers' prompt and log-probabilities."""

import json
import random
import shutil
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import transformers

from tailrace_engine.core.vision_setup import NO_VISION, find_vision
from tailrace_engine.layers.shard import Shard
from tailrace_engine.settings import EngineSettings
from tailrace_engine.vision import layers
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.errors import StartupError
from tailrace_shared.images.processors import why_no_images
from tests.support import vision
from tests.support.checkpoints import edit_tensors, find
from tests.support.engines import answers
from tests.support.image_cores import ImageModel
from tests.support.vision import VISION_FAMILIES, Oracle, picture, user

WIDE = picture(1, (70, 45))
TALL = picture(2, (30, 90))
FIRST_TURN = user("Look:", WIDE, " and ", TALL, "What differs?")
CONVERSATION = [FIRST_TURN, {"role": "assistant", "content": "The shape."}, user(WIDE, "Again?")]


class Served(NamedTuple):
    ours: ImageModel
    oracle: Oracle


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def served(request, tmp_path_factory):
    folder = vision.save(tmp_path_factory.mktemp("vision"), request.param)
    return Served(ImageModel(folder), Oracle(folder, vision.load_processor(folder, request.param)))


def assert_as_transformers(oracle, messages, add, answer, **kwargs):
    inputs = oracle.inputs(messages, **kwargs)
    assert add.prompt == inputs["input_ids"][0].tolist()
    logprobs = oracle.logprobs(inputs, answer.tokens[:-1])[len(add.prompt) - 1 :]
    want = logprobs[range(len(answer.tokens)), answer.tokens]
    got = torch.tensor([each.logprob for each in answer.logprobs])
    torch.testing.assert_close(got, want, atol=2e-3, rtol=0)
    assert answer.tokens == logprobs.argmax(-1).tolist()


def test_any_chunk_size_gives_the_same_bits_cold_and_cached(served):
    add = served.ours.add(CONVERSATION)
    core = served.ours.core(chunk=512)
    counts = Counter()
    [cold] = answers(core, [add], counts)
    assert_as_transformers(served.oracle, CONVERSATION, add, cold)
    assert counts["encoded_images"] == 2

    [cached] = answers(core, [add])
    assert cached.num_cached_tokens > len(add.prompt) - 32
    assert cached.output == cold.output
    for chunk in 1, 7, 50:
        assert answers(served.ours.core(chunk), [add])[0].output == cold.output


def test_every_position_of_the_prompt_has_transformers_logprob(served):
    add = served.ours.add([FIRST_TURN], prompt_logprobs=0)
    core = served.ours.core(chunk=23)
    got = []
    commands = [add]
    while commands or core.busy:
        got += [each.logprob for out in core.step(commands).outputs for each in out.prompt_logprobs]
        commands = []
    logprobs = served.oracle.logprobs(served.oracle.inputs([FIRST_TURN]), [])
    want = logprobs[range(len(add.prompt) - 1), add.prompt[1:]]
    torch.testing.assert_close(torch.tensor(got), want, atol=2e-3, rtol=0)


@pytest.mark.parametrize("opening", ["", "Seven b"])
def test_a_second_question_runs_neither_the_tower_nor_the_prefix(served, opening):
    core = served.ours.core(chunk=32)
    answers(core, [served.ours.add([user(opening, WIDE, "What is in it? Tell me all about it.")])])
    messages = [user(opening, WIDE, "Is it a mill, or is it a river that runs to the sea?")]
    add = served.ours.add(messages)
    counts = Counter()
    [answer] = answers(core, [add], counts)
    assert_as_transformers(served.oracle, messages, add, answer)
    assert not counts["encoded_images"]
    [image] = add.images
    looks_behind_its_window = served.ours.spec.sees_behind_window
    assert answer.num_cached_tokens > image.stop - 16 or looks_behind_its_window


def test_two_images_under_one_question_share_nothing_after_they_begin(served):
    adds = [served.ours.add([user(picture(seed), "What?")], seed) for seed in range(2)]
    assert adds[0].prompt == adds[1].prompt
    alone = [answers(served.ours.core(64), [add])[0].output for add in adds]
    assert alone[0] != alone[1]
    core = served.ours.core(64)
    assert [answers(core, [add])[0].output for add in adds] == alone
    text = served.ours.add([user("No picture here, only words.")], 2)
    together = answers(served.ours.core(64), [*adds, text])
    assert [each.output for each in together] == [*alone, answers(core, [text])[0].output]


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4-unified", "gemma3"])
def test_the_reference_back_end_agrees(tmp_path, name):
    ours = ImageModel(vision.save(tmp_path, name), ReferenceOps())
    add = ours.add([FIRST_TURN])
    oracle = Oracle(tmp_path, vision.load_processor(tmp_path, name))
    assert_as_transformers(oracle, [FIRST_TURN], add, answers(ours.core(40), [add])[0])


@pytest.mark.parametrize("name", VISION_FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_the_tower_of_a_gpu_gives_the_same_features(tmp_path, monkeypatch, name, dtype, tolerance):
    """A GPU's tower runs on torch and in 16 bits, which a CPU can do too."""

    def features(tower):
        encoding = tower(image)
        while (result := encoding.advance(8, may_wait=True)) is None:
            pass
        return torch.from_numpy(result)

    ours = ImageModel(vision.save(tmp_path, name))
    [image] = ours.add([user(WIDE, "What?")]).images
    want = features(ours.tower)

    ops = ReferenceOps()
    monkeypatch.setattr(ops, "activation_dtype", lambda _: dtype)
    monkeypatch.setattr(layers, "uses_back_end", lambda _: False)
    monkeypatch.setitem(layers.ROWS_AT_ONCE, "cpu", 13)
    monkeypatch.setitem(layers.PAIRS_AT_ONCE, "cpu", 1000)
    got = features(find_vision(find(tmp_path), EngineSettings(), Shard()).load(ops, dtype))
    assert (got - want).norm() < tolerance * want.norm()


def test_a_towers_bits_depend_on_neither_its_pieces_nor_its_threads(tmp_path, monkeypatch):
    vision.save(tmp_path, "qwen2.5-vl")
    whole = ImageModel(tmp_path)
    add = whole.add([FIRST_TURN])
    want = answers(whole.core(64), [add])[0].output
    monkeypatch.setitem(layers.ROWS_AT_ONCE, "cpu", 13)
    monkeypatch.setitem(layers.PAIRS_AT_ONCE, "cpu", 1000)
    assert answers(ImageModel(tmp_path, CpuOps(2)).core(64), [add])[0].output == want


@pytest.mark.parametrize(
    ("name", "kwargs", "as_transformers_takes_them"),
    [
        ("qwen3-vl", {"max_pixels": 900}, {"size": {"shortest_edge": 256, "longest_edge": 900}}),
        ("qwen3-vl", {"size": {"shortest_edge": 5000, "longest_edge": 6000}}, None),
        ("gemma4", {"max_soft_tokens": 140}, None),
        ("idefics3", {"do_image_splitting": False}, None),
        ("idefics3", {"size": {"longest_edge": 40}}, None),
    ],
)
def test_mm_processor_kwargs(tmp_path, name, kwargs, as_transformers_takes_them):
    ours = ImageModel(vision.save(tmp_path, name))
    messages = [user(WIDE, "What?")]
    add = ours.add(messages, mm_processor_kwargs=kwargs)
    assert len(add.prompt) != len(ours.add(messages).prompt)
    oracle = Oracle(tmp_path, vision.load_processor(tmp_path, name))
    [answer] = answers(ours.core(64), [add])
    assert_as_transformers(oracle, messages, add, answer, **as_transformers_takes_them or kwargs)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("qwen3-vl", {}),
        ("gemma4", {}),
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 35}}),
        ("idefics3", {"size": {"longest_edge": 12}}),
    ],
)
def test_any_shape_gives_transformers_tokens_and_pixels(tmp_path, name, kwargs):
    ours = ImageModel(vision.save(tmp_path, name))
    oracle = Oracle(tmp_path, vision.load_processor(tmp_path, name))
    rng = random.Random(0)
    for seed in range(40):
        size = [round(2 ** rng.uniform(2, 8)) for _ in range(2)]
        messages = [user(picture(seed, size), "What?")]
        add = ours.add(messages, mm_processor_kwargs=kwargs)
        want = oracle.inputs(messages, **kwargs)
        assert add.prompt == want["input_ids"][0].tolist(), size
        got = ours.tower._prepare(add.images[0])["pixel_values"].flatten()
        assert torch.equal(got, want["pixel_values"].flatten()[: len(got)]), size


def answer_of(folder):
    ours = ImageModel(folder)
    return answers(ours.core(64), [ours.add([FIRST_TURN])])[0].output


def test_qwen2_5_vl_as_it_is_published(tmp_path, caplog):
    want = answer_of(vision.save(tmp_path, "qwen2.5-vl"))
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(text | config | {"rope_theta": 100.0, "rope_scaling": scaling}))
    assert answer_of(tmp_path) == want
    assert not [each for each in caplog.records if each.name.startswith("tailrace")]


def test_qwen3_vls_experts_may_be_stored_either_way_round(tmp_path):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].transpose(1, 2).contiguous()

    want = answer_of(vision.save(tmp_path, "qwen3-vl-moe"))
    edit_tensors(tmp_path, transpose)
    assert answer_of(tmp_path) == want


def test_a_towers_missing_or_further_tensor_is_named(tmp_path):
    name = "model.connector.modality_projection.proj.weight"
    further = "model.vision_model.novelty.weight"
    vision.save(tmp_path, "idefics3")
    edit_tensors(tmp_path, lambda tensors: tensors.update({further: tensors[name] + 1}))
    with pytest.raises(StartupError, match=further):
        ImageModel(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(StartupError, match=r"no tensor connector\.modality_projection"):
        ImageModel(tmp_path)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5", "gemma3", "gemma4", "gemma4-unified"])
def test_a_checkpoint_in_bfloat16_is_computed_in_float32(tmp_path, name):
    load = transformers.AutoModelForImageTextToText.from_pretrained
    whole = vision.save(tmp_path / "whole", name)
    rounded = shutil.copytree(whole, tmp_path / "rounded")
    load(whole, dtype=torch.bfloat16).save_pretrained(rounded)
    ours = ImageModel(rounded)
    add = ours.add([FIRST_TURN])
    oracle = Oracle(rounded, vision.load_processor(rounded, name))
    assert_as_transformers(oracle, [FIRST_TURN], add, answers(ours.core(64), [add])[0])


def test_a_checkpoint_without_its_tower_or_its_processor_serves_text(tmp_path, caplog):
    def drop_tower(tensors):
        for name in [name for name in tensors if "visual" in name]:
            del tensors[name]

    checkpoint = find(vision.save(tmp_path, "qwen3-vl"))
    edit_tensors(tmp_path, drop_tower)
    assert find_vision(checkpoint, EngineSettings(), Shard()) is NO_VISION
    assert "no tensors of its vision tower" in caplog.text
    (tmp_path / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in why_no_images(checkpoint)
