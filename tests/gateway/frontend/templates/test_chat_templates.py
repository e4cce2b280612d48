"""A chat template gets each message's content in a form that it reads."""

import pytest
import transformers

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.errors import RequestError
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
    tokenizer = Tokenizer(find(tiny), FrontendSettings(chat_template=template))
    return tokenizer.render(Chat(messages=messages, **options))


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
    call = '[{"name": "grind", "arguments": {}}]'  # which this template does not write itself
    assert render(tiny, template, messages) == f"[system]a\nb.[user]c|[assistant]{call}|[tool]d."


def test_a_template_may_read_another_form_when_there_are_tools(tiny):
    template = each_message("{% if tools %}{{ m.content }}{% else %}" + LOOP + "{% endif %}")
    messages = [{"role": "user", "content": parts("a", "b")}]
    assert render(tiny, template, messages) == "[user]a|b|"
    assert render(tiny, template, messages, tools=TOOLS) == "[user]a\nb"


def test_a_final_message_in_parts_can_be_continued(tiny):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    got = render(tiny, each_message(LOOP), messages, continue_final_message=True)
    assert got == "[user]a|[assistant]b"


def turns(*roles):
    return [{"role": role, "content": role[0]} for role in roles]


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        (["developer", "user"], "[system]d[user]u"),
        (["system", "developer", "developer", "user"], "[system]s\n\nd\n\nd[user]u"),
        (["user", "developer"], "[user]u[system]d"),
        (["system", "system", "user"], "[system]s[system]s[user]u"),
    ],
)
def test_a_developer_message_becomes_a_system_message(tiny, roles, prompt):
    assert render(tiny, each_message("{{ m.content }}"), turns(*roles)) == prompt


def test_a_template_that_names_the_developer_gets_that_role(tiny):
    template = each_message("{{ '!' if m.role == 'developer' }}")
    assert render(tiny, template, turns("developer", "user")) == "[developer]![user]"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "input_text", "text": "no"}]},
        {"content": [{"type": "output_text", "text": "no", "annotations": []}]},
        {"content": [{"type": "refusal", "refusal": "no"}]},
        {"content": [{"type": "thinking", "thinking": "no"}]},
        {"content": None, "refusal": "no"},
    ],
)
def test_text_is_read_wherever_a_client_puts_it(tiny, fields):
    messages = [{"role": "assistant", **fields}]
    assert render(tiny, each_message("{{ m.content }}"), messages) == "[assistant]no"


def test_documents_reach_a_template_that_reads_them_and_are_refused_by_another(tiny):
    chat = {"messages": turns("user"), "documents": [{"title": "Mills", "text": "They grind."}]}
    assert render(tiny, "{{ documents[0].text }}", **chat) == "They grind."
    with pytest.raises(RequestError, match="does not read documents"):
        render(tiny, each_message("{{ m.content }}"), **chat)
