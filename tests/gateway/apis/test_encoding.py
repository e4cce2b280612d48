"""JSON as it goes out."""

import json

from tailrace_gateway.apis.encoding import one_line


def test_no_character_can_split_an_event_or_a_result_line():
    content = {"text": "".join(map(chr, range(0xD800)))}
    [line] = one_line(content).decode().splitlines()
    assert json.loads(line) == content
