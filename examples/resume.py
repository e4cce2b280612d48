"""Hang up after every tenth event of a stream, and resume it with no text lost.

Usage: python resume.py [URL]
"""

import json
import sys

import httpx

http = httpx.Client(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000")
body = {"prompt": "A water wheel", "max_tokens": 60, "stream": True, "resumable": True}
connection = http.stream("POST", "/v1/completions", json=body)
finish_reason = None
while not finish_reason:
    with connection as response:
        stream_id = response.raise_for_status().headers["X-Stream-Id"]
        for line in response.iter_lines():
            if line.startswith("id: "):
                event_id = line.removeprefix("id: ")
            elif line.startswith("data: "):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                print(choice["text"], end="", flush=True)
                finish_reason = choice["finish_reason"]
                if finish_reason or int(event_id) % 10 == 0:
                    break
    connection = http.stream("GET", f"/v1/streams/{stream_id}", headers={"Last-Event-ID": event_id})
print(f" [{finish_reason}]")
