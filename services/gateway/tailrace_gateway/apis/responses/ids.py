"""The ids of responses and their items. Those of a stored one lead back to it, on any gateway."""

from typing import NamedTuple

from tailrace_gateway.frontend.call import Call

RESPONSE_PREFIX = "resp_"


class ItemPlace(NamedTuple):
    response_id: str
    position: int  # in the response's output


def response_id(call: Call) -> str:
    return RESPONSE_PREFIX + (call.stream_id or call.response_options.request_id)


def item_id(call: Call, prefix: str, position: int) -> str:
    return f"{prefix}_{position}_{response_id(call).removeprefix(RESPONSE_PREFIX)}"


def find_item(item_id: str) -> ItemPlace | None:
    _, _, rest = item_id.partition("_")
    position, _, stream_id = rest.partition("_")
    if not (position.isascii() and position.isdigit() and len(position) < 10 and stream_id):
        return None
    return ItemPlace(RESPONSE_PREFIX + stream_id, int(position))
