"""What browsers and proxies need: CORS, and streams that are never silent for long."""

import asyncio
import socket

import httpx
import pytest
from prometheus_client import CollectorRegistry

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.http import event_stream
from tailrace_gateway.http.app import Routes
from tailrace_gateway.http.base import Readiness, base_app
from tailrace_gateway.http.origins import allow_origins
from tailrace_gateway.settings import AccessSettings, FrontendSettings, ServerSettings
from tailrace_shared.errors import StartupError
from tests.support.api import sse_data
from tests.support.checkpoints import find
from tests.support.frontends import SilentBus, make_frontend, token_event

FOREIGN = "https://a.example"
ALLOW_ORIGIN = "access-control-allow-origin"


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(find(tiny), FrontendSettings())


def client_of(frontend, *, keys=(), allowed=None, is_private=True):
    access = Access(AccessSettings(api_key=keys))
    app = base_app(
        access,
        CollectorRegistry(),
        check_readiness=lambda: Readiness(True, {}),
        is_alive=lambda: True,
    )
    app.include_router(Routes(frontend, access, MemoryBudget(1 << 30)).router)
    allow_origins(app, ServerSettings(allowed_origins=allowed), is_private=is_private)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:5173", "http://127.0.0.1", "http://[::1]:80", "https://a.localhost"],
)
async def test_a_page_on_loopback_is_allowed(model, origin):
    async with client_of(make_frontend(model)) as http:
        response = await http.get("/v1/models", headers={"Origin": origin})
    assert (response.status_code, response.headers[ALLOW_ORIGIN]) == (200, origin)
    assert "X-Stream-Id" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "http://localhost.a.example", "http://127.0.0.1.a.example"]
)
async def test_a_private_server_runs_nothing_for_another_page(model, origin):
    bus = SilentBus()
    headers = {"Origin": origin, "Content-Type": "text/plain"}  # This needs no preflight.
    async with client_of(make_frontend(model, bus)) as http:
        response = await http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)
    assert (response.status_code, bus.submitted) == (403, [])
    assert "--allowed-origins" in response.json()["error"]["message"]


async def test_any_other_server_only_hides_its_answer_from_that_page(model):
    async with client_of(make_frontend(model), is_private=False) as http:
        response = await http.get("/v1/models", headers={"Origin": FOREIGN})
    assert (response.status_code, response.headers.get(ALLOW_ORIGIN)) == (200, None)


@pytest.mark.parametrize("allowed", ['["*"]', f'["{FOREIGN}"]', '["HTTPS://A.example:443/"]'])
async def test_a_listed_page_needs_no_key_for_its_preflight_and_can_read_a_401(model, allowed):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    async with client_of(make_frontend(model), keys=("k",), allowed=allowed) as http:
        http.headers["Origin"] = FOREIGN
        responses = [
            await http.options("/v1/completions", headers=asks),
            await http.get("/version"),
        ]
    assert [response.status_code for response in responses] == [200, 401]
    assert all(response.headers[ALLOW_ORIGIN] in ("*", FOREIGN) for response in responses)


@pytest.mark.parametrize("allowed", [FOREIGN, "*", "[1]", '["a.example"]', f'["{FOREIGN}/app"]'])
def test_a_bad_list_of_origins_is_refused(allowed):
    with pytest.raises(StartupError, match=r"--allowed-origins.*https://a\.example"):
        ServerSettings(allowed_origins=allowed)


def test_only_a_keyless_server_on_loopback_is_private():
    with socket.create_server(("127.0.0.1", 0)) as loopback, socket.socket() as any_address:
        assert Access(AccessSettings()).is_private(loopback)
        assert not Access(AccessSettings()).is_private(any_address)
        assert not Access(AccessSettings(api_key=("k",))).is_private(loopback)


async def test_a_waiting_stream_sends_comments_between_whole_events(model, monkeypatch):
    assert 2 * event_stream.KEEP_ALIVE_SECONDS <= 15
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    frontend = make_frontend(model)
    async with client_of(frontend) as http:
        body = {"prompt": "a", "stream": True}
        asking = asyncio.create_task(http.post("/v1/completions", json=body))
        for index in range(2):
            for _ in range(20):
                await asyncio.sleep(0.01)
            [stream] = frontend.streams
            request = stream.call.requests[0]
            stream.receive(token_event(request, start=index, token_id=70, is_last=index == 1))
        text = (await asking).text
    before, between, after, _ = text.split("data: ")
    assert before.startswith(": keep-alive\n\n")
    assert between.endswith("\n\n: keep-alive\n\n")
    assert "keep-alive" not in after
    assert len(sse_data(text)) == 2


@pytest.mark.parametrize(("host", "status"), [("127.0.0.1:8000", 200), ("rebound.example", 403)])
async def test_the_console_is_allowed_whatever_is_listed(model, host, status):
    async with client_of(make_frontend(model), allowed=f'["{FOREIGN}"]') as http:
        response = await http.get("/v1/models", headers={"host": host, "origin": f"http://{host}"})
    assert response.status_code == status
