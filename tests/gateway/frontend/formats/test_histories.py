"""A conversation reaches the model in full, whatever its template would refuse or drop."""

import pytest

from tests.support.replies import QUESTION, Speaker, tool_calls

F = '{"name": "f", "arguments": {"n": 1}}'
ONE = ("f", {"n": 1})


def test_a_template_that_knows_no_tools_still_shows_calls_and_results(tmp_path):
    alternating = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    reply = {"role": "assistant", "tool_calls": tool_calls([ONE, ONE])}
    results = [{"role": "tool", "content": "r"}] * 2
    result = "<tool_response>\nr\n</tool_response>"
    prompt = Speaker(tmp_path, alternating).prompt([*QUESTION, reply, *results])
    assert prompt == f"Well?|[{F}, {F}]|{result}\n{result}|"


def test_a_broken_call_of_ours_can_be_sent_back(speaker):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"s": "unfinished'}}
    assert "unfinished" in speaker.prompt([*QUESTION, {"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize(
    ("shown", "prompt"),
    [
        ("{{ tools[0].function.description + tools[0].function.name }}", "g"),
        ("{{ messages[0].tools }}.", '[{"name": "g"}].'),
        (
            "{{ messages[0].content }}",
            'You can call these tools:\n[{"name": "g"}]\n\nWrite a call like this:\n'
            '[tool_name(parameter="value")]',
        ),
    ],
)
def test_the_tools_reach_the_model_wherever_its_template_wants_them(tmp_path, shown, prompt):
    speaker = Speaker(tmp_path, shown, tool_call_parser="pythonic")
    assert speaker.prompt(QUESTION, tools=[{"function": {"name": "g"}}]) == prompt


@pytest.mark.parametrize(
    ("condition", "prompt"),
    [
        ("true", "system:0|system:1|user:2|assistant:3|system:4|user:5|"),
        ("loop.first", "system:0\n\n1|user:2|assistant:3|user:4\n\n5|"),
    ],
)
def test_a_later_system_message_keeps_its_place(tmp_path, condition, prompt):
    template = (
        f"{{% for m in messages %}}{{% if m.role != 'system' or {condition} %}}"
        "{{ m.role }}:{{ m.content }}|{% endif %}{% endfor %}"
    )
    roles = "system", "system", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert Speaker(tmp_path, template).prompt(messages) == prompt
