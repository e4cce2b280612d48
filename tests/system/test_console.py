"""The console, in a real browser."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client import CollectorRegistry

from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.gateway import Gateway
from tailrace.runtime.keywords import take_settings
from tailrace.runtime.lifecycle import running
from tailrace_engine.messages import Sampling
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.errors import RequestError
from tests.support import vision
from tests.support.api import Api
from tests.support.checkpoints import EOS, find
from tests.support.deployment import SHORT_SESSION, Deployment, connect, launcher, status_of
from tests.support.fakes import FakeCoreFactory, expected_output
from tests.support.processes import Service, wait_for
from tests.support.scripted import ScriptedEngine
from tests.support.templates import TEMPLATES

QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUESTION = "What's a mill?"
LONG_ANSWER = 300  # tokens
MARKUP = """<script>document.title = "ran"</script><img src="/pixel" onerror="document.title='ran'">

![cat](http://127.0.0.1:9/cat.png) [click](javascript:document.title=1) **bold** snake_case_name

1. one
   - `<b>`
2. two

| a | b |
|---|---|
| 1 | 2 |

```html
<i>code</i>
```"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_BROWSER)


@pytest.fixture
def page(browser):
    """It must raise no error, break no rule of its own policy, and ask only one server."""
    with browser.new_context() as context:
        page = context.new_page()
        problems = []
        origins = set()
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda line: "Security Policy" in line.text and problems.append(line.text)
        )
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert problems == []
    assert len(origins) == 1


@pytest.fixture(scope="module")
def scripted(tiny):
    """A gateway with two keys, on a thread of its own, whose engine says what it is told to."""
    model = load_model(find(tiny), FrontendSettings(chat_template=TEMPLATES["qwen3"].template))
    keywords = {"api_key": ["first", "second"], "port": 0}
    settings = [take_settings(each, keywords) for each in (ServiceConfig, GatewayConfig)]
    started = Future()
    stopping = threading.Event()

    async def serve():
        engine = ScriptedEngine(model)
        async with running(engine.bus.serve(engine)), contextlib.AsyncExitStack() as exits:
            gateway = Gateway(exits, *settings, CollectorRegistry())
            await gateway.open(engine.new_frontend())
            loop = asyncio.get_running_loop()
            engine.url = f"http://127.0.0.1:{gateway._http_socket.getsockname()[1]}"
            engine.say = lambda text: asyncio.run_coroutine_threadsafe(
                engine.will_say(text), loop
            ).result()
            started.set_result(engine)
            await asyncio.to_thread(stopping.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    yield started.result(60)
    stopping.set()
    thread.join()


@pytest.fixture(scope="module")
def slow(tiny):
    with Service("serve", tiny, "--port=0", launcher=launcher("fake", 0.01)) as server:
        yield Api(server.url)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def open_with_key(page, scripted):
    page.goto(scripted.url)
    give_key(page, "first")


def ask(page, text=QUESTION):
    """It uses the keyboard alone."""
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def wait_for_the_end(page):
    expect(page.get_by_role("button", name="Retry")).to_be_visible()


def saved_answer(page):
    return json.loads(page.evaluate("sessionStorage['tailrace.chat']"))["turns"][-1]


def begin_long_answer(page, api):
    """Return the text that it must come to."""
    messages = [{"role": "user", "content": QUESTION}]
    prompt = api.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    for seed in range(100):
        # The fake model may stop at any token, so look for a seed with which it does not.
        tokens = expected_output(prompt, Sampling(LONG_ANSWER, seed=seed), FakeCoreFactory.vocab)
        if EOS not in tokens:
            break
    [choice] = api.ask(messages=messages, seed=seed, max_tokens=LONG_ANSWER)["choices"]
    page.goto(api.url)
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label("Max tokens").fill(str(LONG_ANSWER))
    page.get_by_label("Message", exact=True).focus()
    ask(page)
    expect(page.locator(".facts")).to_contain_text("tokens/s")
    return choice["message"]["content"]


def test_a_chat_with_a_thought_a_tool_and_a_retry(page, scripted):
    open_with_key(page, scripted)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Tools").fill('[{"type": "function", "function": {"name": "grind"}}]')
    page.get_by_label("Message", exact=True).focus()
    scripted.say(
        '<think>Hmm.</think><tool_call>{"name": "grind", "arguments": {"a": 1}}</tool_call>'
    )
    ask(page)
    wait_for_the_end(page)
    assert scripted.requests[-1].sampling.temperature == 0.25
    assert "Be brief." in scripted.last_prompt
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text("Hmm.")).to_be_visible()
    expect(page.locator(".code")).to_contain_text('Tool call: grindCopy{"a": 1}')
    expect(page.locator(".facts")).to_contain_text(re.compile(r"3 of \d+ prompt tokens cached"))

    scripted.error = RequestError("the wheel <b>broke</b>", status=500)
    page.get_by_label("Result of grind").fill("flour")
    page.keyboard.press("Enter")
    expect(page.locator(".answer .error").last).to_contain_text("error: the wheel <b>broke</b>")
    assert "flour" in scripted.last_prompt
    scripted.error = None
    scripted.say("It made flour.")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".answer .content").last).to_have_text("It made flour.")
    expect(page.locator(".answer")).to_have_count(2)


def test_markup_stays_text_and_markdown_is_drawn(page, scripted):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    open_with_key(page, scripted)
    scripted.say(MARKUP)
    ask(page, MARKUP)
    wait_for_the_end(page)
    assert page.locator(".question").text_content() == MARKUP
    expect(page.locator("#transcript").locator("script, img, b, i, em")).to_have_count(0)
    answer = page.locator(".answer")
    expect(answer).to_contain_text('<script>document.title = "ran"</script>')
    expect(answer.locator("a")).to_have_text(["Image: cat"])
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("ol > li")).to_have_count(2)
    expect(answer.locator("ol ul code")).to_have_text("<b>")
    expect(answer.locator("td")).to_have_text(["1", "2"])
    expect(answer.locator("pre")).to_have_text("<i>code</i>")
    assert page.title() == "Tailrace"
    assert not [url for url in urls if url.endswith(("pixel", "cat.png"))]
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_nothing_is_shown_without_a_key_and_nothing_passes_to_the_next_one(page, scripted):
    page.goto(scripted.url)
    for key in "wrong", "clé":
        give_key(page, key)
        expect(page.get_by_role("alert")).to_have_text("The server does not accept this key.")
    assert "tiny" not in page.content()
    give_key(page, "first")
    scripted.say("Only for the first.")
    ask(page)
    wait_for_the_end(page)
    page.get_by_role("button", name="Forget key").click()
    assert not re.search("tiny|Only for|embedded", page.content())
    give_key(page, "second")
    expect(page.locator("#transcript")).to_contain_text("anything")
    page.reload()
    expect(page.locator("#transcript")).to_contain_text("anything")


def test_the_code_that_it_shows_makes_the_same_request(page, scripted):
    open_with_key(page, scripted)
    page.get_by_label("Seed").fill("3")
    scripted.say("Fine.")
    page.get_by_label("Message", exact=True).focus()
    ask(page, """It's "$HOME" `x` \\ é\nnext""")
    wait_for_the_end(page)
    want = scripted.requests[-1]
    page.get_by_role("button", name="Show as code").click()
    curl, python = page.locator("dialog code").all_text_contents()
    assert "first" not in curl + python
    for command in ["bash", "-c", curl], [sys.executable, "-c", python]:
        variables = os.environ | {"TAILRACE_API_KEY": "first"}
        assert "Fine." in subprocess.check_output(command, env=variables, text=True, timeout=60)
        got = scripted.requests[-1]
        assert (got.prompt, got.sampling) == (want.prompt, want.sampling)


def test_a_stop_cancels_the_request_and_a_reload_goes_on(page, slow):
    want = begin_long_answer(page, slow)
    page.keyboard.press("Escape")
    expect(page.locator(".facts")).to_contain_text("Stopped")
    wait_for(lambda: slow.load()[0] == 0)
    assert 'status="499"' in slow.http.get("/metrics").text

    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".facts")).to_contain_text("tokens/s")
    page.reload()
    assert saved_answer(page)["state"] == "open"
    wait_for_the_end(page)
    assert saved_answer(page)["content"] == want
    expect(page.locator(".facts")).to_contain_text(f"{LONG_ANSWER} tokens")


def test_an_engine_dies_and_then_the_gateway(page, broker, tiny):
    with Deployment(broker, tiny, SHORT_SESSION, core="fake", delay=0.008) as made:
        engines = [made.engine(), made.engine()]
        gateway = made.gateway()
        api = connect(gateway, 2)
        want = begin_long_answer(page, api)
        [busy] = wait_for(lambda: [each for each in engines if status_of(api, each)["running"]])
        busy.process.kill()
        wait_for_the_end(page)
        assert saved_answer(page)["content"] == want
        page.get_by_role("link", name="Fleet").click()
        expect(page.locator(".state.gone")).to_have_count(1)
        expect(page.locator(".state.up")).to_have_count(1)
        expect(page.locator(".plot", has_text="Failovers").locator("strong")).to_have_text("1")

        page.get_by_role("link", name="Chat").click()
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".facts")).to_contain_text("tokens/s")
        gateway.process.kill()
        expect(page.get_by_role("status")).to_contain_text("The server cannot be reached")
        expect(page.locator(".answer .error")).to_contain_text("connection to the server was lost")
        made.gateway(f"--port={api.url.rpartition(':')[2]}")
        wait_for_the_end(page)
        assert saved_answer(page)["content"] == want


GIVE_FILE = """([selector, kind, type, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], "a file", { type }));
    const options = { bubbles: true, cancelable: true };
    const event = kind === "paste"
        ? new ClipboardEvent(kind, { ...options, clipboardData: transfer })
        : new DragEvent(kind, { ...options, dataTransfer: transfer });
    document.querySelector(selector).dispatchEvent(event);
}"""


def test_images_are_pasted_dropped_and_picked(page, tmp_path):
    files = [vision.file_of(vision.picture(seed)) for seed in range(3)]
    with Service("serve", vision.save(tmp_path, "idefics3"), "--port=0") as server:
        page.goto(server.url)
        page.get_by_label("Max tokens").fill("4")
        page.evaluate(GIVE_FILE, ["#message", "paste", "image/png", list(files[0])])
        page.evaluate(GIVE_FILE, ["#transcript", "drop", "image/png", list(files[1])])
        picked = {"name": "b.png", "mimeType": "image/png", "buffer": files[2]}
        page.locator("#picker").set_input_files(picked)
        page.evaluate(GIVE_FILE, ["#transcript", "drop", "application/pdf", [0]])
        expect(page.get_by_text("a file: it is not a PNG")).to_be_visible()
        page.get_by_role("button", name="Remove image 2").click()

        page.get_by_label("Message", exact=True).focus()
        with page.expect_request("**/chat/completions") as asked:
            ask(page)
        assert asked.value.post_data_json["messages"] == vision.question(*files[::2], text=QUESTION)
        wait_for_the_end(page)
        expect(page.locator(".facts")).to_contain_text("prompt tokens cached")
        expect(page.locator("#attachments img")).to_have_count(0)
        page.reload()
        expect(page.locator(".question img")).to_have_count(2)
        expect(page.get_by_alt_text("Image 1")).to_have_js_property("naturalWidth", 70)
