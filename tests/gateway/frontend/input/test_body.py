"""The rules by which request bodies are parsed."""

import pytest
from pydantic import ValidationError

from tailrace_gateway.apis.openai.requests import ChatBody, CompletionBody
from tailrace_gateway.http.app import DetokenizeBody


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (DetokenizeBody, {"tokens": [""] * 99}),
        (ChatBody, {"messages": [1] * 99}),
        (ChatBody, {"messages": [{"role": "user", "tool_calls": [1] * 99}]}),
        (CompletionBody, {"prompt": "a", "logit_bias": dict.fromkeys(range(99), "x")}),
    ],
)
def test_a_list_of_bad_items_makes_one_error(body, fields):
    with pytest.raises(ValidationError) as caught:
        body.model_validate(fields)
    assert caught.value.error_count() == 1
