"""A Hugging Face hub on loopback that serves one folder, with a cache of its own."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import transformers.utils.hub
from huggingface_hub import constants

REPOSITORY = "mill/model"
COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = self.content(unquote(urlsplit(self.path).path))
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        body = body or b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def content(self, path):
        folder = self.server.folder
        files = {
            str(file.relative_to(folder)): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        if "/resolve/" in path:
            return files.get(path.partition("/resolve/")[2].partition("/")[2])
        if "/tree/" not in path:
            return json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        under = path.partition("/tree/")[2].partition("/")[2]
        tree = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
            if name.startswith(under)
        ]
        return json.dumps(tree).encode() if tree else None

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, cache):
    """Point the hub's clients at `folder`. Yields a function that takes them offline."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = folder
    url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.utils.hub.hf_api(), "endpoint", url)
        patch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield lambda: patch.setattr(constants, "HF_HUB_OFFLINE", True)
        finally:
            server.shutdown()
