"""A small client for the HTTP API."""

import json

import httpx


def sse_data(text):
    frames = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    assert frames[-1] == "[DONE]"
    return [json.loads(frame) for frame in frames[:-1]]


def path_for(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def text_of(choice):
    """A choice's text, followed by the arguments of its tool calls."""
    message = choice.get("message") or choice.get("delta") or {}
    arguments = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    return choice.get("text", message.get("content") or "") + "".join(arguments)


class Api:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120)

    def post(self, **body):
        return self.http.post(path_for(body), json=body)

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, **body):
        response = self.post(**body, stream=True)
        assert response.status_code == 200, response.text
        return sse_data(response.text)

    def texts(self, **body):
        """Each choice's text. Checks that a stream gives the same, and ends each choice once."""
        whole = self.ask(**body)["choices"]
        streamed = [choice for chunk in self.chunks(**body) for choice in chunk["choices"]]
        for choice in whole:
            own = [each for each in streamed if each["index"] == choice["index"]]
            assert "".join(map(text_of, own)) == text_of(choice)
            reasons = [each["finish_reason"] for each in own]
            assert reasons == [None] * (len(own) - 1) + [choice["finish_reason"]]
        return [text_of(choice) for choice in whole]

    def engines(self):
        models = self.http.get("/health").json()["models"].values()
        return [engine for model in models for engine in model["engines"]]

    def load(self):
        """Running requests, waiting requests and KV cache usage, each summed over the engines."""
        names = "running", "waiting", "kv_cache_usage"
        engines = self.engines()
        return tuple(sum(engine[name] for engine in engines) for name in names)
