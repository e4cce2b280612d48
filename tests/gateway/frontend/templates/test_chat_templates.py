"""A chat template gets each message's content in a form that it reads."""

import pytest
import transformers

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import find

LOOP = "{% for part in m.content %}{{ part.text }}|{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + LOOP + "{% endif %}"
CALL = {"id": "1", "type": "function", "function": {"name": "grind", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "grind"}}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def each_message(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


def render(tiny, template, messages, **options):
    return Tokenizer(find(tiny), template).render(Chat(messages=messages, **options))


@pytest.mark.parametrize(
    ("body", "given", "passed"),
    [
        ("{{ m.content }}", "a", "a"),
        ("{{ m.content }}", parts("a", "b"), "a\nb"),
        ("{{ m.content | tojson }}", parts("a", "b"), "a\nb"),
        ("{{ '>' + m.content | trim }}", parts("a", "b"), "a\nb"),
        (LOOP, "a", parts("a")),
        (LOOP, parts("a", "b"), parts("a", "b")),
        (
            "{% set c = m['content'] %}{% for p in c %}{{ p.text | upper }}{% endfor %}",
            "a",
            parts("a"),
        ),
        ("{{ m.content | map(attribute='text') | join(' ') }}", "a", parts("a")),
        ("{{ m.content[0].text }}", parts("a", "b"), parts("a\nb")),
        (EITHER, "a", "a"),
        (EITHER, parts("a", "b"), parts("a", "b")),
    ],
)
def test_the_prompt_is_that_of_transformers_for_the_form_that_is_read(tiny, body, given, passed):
    roles = "system", "user", "assistant", "critic"
    want = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        [{"role": role, "content": passed} for role in roles],
        chat_template=each_message(body),
        tokenize=False,
    )
    messages = [{"role": role, "content": given} for role in roles]
    if body == EITHER:  # a role that templates do not know gets a string
        messages.pop()
        want = want.partition("[critic]")[0]
    assert render(tiny, each_message(body), messages) == want
    assert "a" in want.lower().removeprefix("[system]").partition("[")[0]


def test_each_role_gets_its_own_form_in_a_template_that_checks_their_order(tiny):
    template = (
        "{% if messages[0].role != 'system' %}{{ raise_exception('system first') }}{% endif %}"
        + each_message(
            "{% if m.role in ('system', 'tool') %}{{ m.content + '.' }}{% else %}"
            + LOOP
            + "{% endif %}"
        )
    )
    messages = [
        {"role": "system", "content": parts("a", "b")},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": parts("d")},
    ]
    assert render(tiny, template, messages) == "[system]a\nb.[user]c|[assistant]|[tool]d."


def test_a_template_may_read_another_form_when_there_are_tools(tiny):
    template = each_message("{% if tools %}{{ m.content }}{% else %}" + LOOP + "{% endif %}")
    messages = [{"role": "user", "content": parts("a", "b")}]
    assert render(tiny, template, messages) == "[user]a|b|"
    assert render(tiny, template, messages, tools=TOOLS) == "[user]a\nb"


def test_a_final_message_in_parts_can_be_continued(tiny):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    got = render(tiny, each_message(LOOP), messages, continue_final_message=True)
    assert got == "[user]a|[assistant]b"
