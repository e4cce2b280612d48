"""Batch lines and their results."""

import json


def job(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"prompt": "the"} | body}
    return json.dumps(line, ensure_ascii=False).encode()


def finals(records):
    """The first whole result for each custom_id."""
    found = {}
    for record in records:
        if dict(record.headers)["final"] == b"true":
            found.setdefault(record.key.decode(), json.loads(record.value))
    return found


def text(result):
    assert result["error"] is None, result
    return result["response"]["body"]["choices"][0]["text"]
