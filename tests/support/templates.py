"""Small chat templates, each of which writes thoughts and tool calls as one family's does."""

from typing import NamedTuple

END = "<end>"
REPLY = "<start>assistant"


class Family(NamedTuple):
    tool_format: str  # vLLM's name for it
    calls: str  # Jinja that writes `calls`, a list of names and arguments
    tokens: tuple[str, ...] = ()  # those that are special
    thought: tuple[str, str] | None = None
    text: str = "{{ m.content }}"

    @property
    def template(self):
        thought = "{{ m.thinking }}".join(self.thought) if self.thought else ""
        return (
            "{% macro gemma(v) %}"
            "{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
            "{% for k, x in v | dictsort(true) %}{{ k }}:{{ gemma(x) }}"
            "{{ '' if loop.last else ',' }}{% endfor %}}"
            "{% elif v is sequence %}[{% for x in v %}{{ gemma(x) }}"
            "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}"
            "{% endmacro %}"
            "{% if tools %}<start>tools {{ tools | tojson }}<end>{% endif %}"
            "{% for m in messages %}<start>{{ m.role }}"
            "{% if m.role == 'assistant' %}"
            f"{{% if m.thinking %}}{thought}{{% endif %}}"
            f"{{% if m.content %}}{self.text}{{% endif %}}"
            "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
            f"{self.calls}{{% endif %}}"
            "{% else %} {{ m.content }}{% endif %}<end>{% endfor %}"
            "{% if add_generation_prompt %}<start>assistant{{ opening }}{% endif %}"
        )


def each_call(body, separator=""):
    between = "{{ '' if loop.last else '" + separator + "' }}"
    return "{% for c in calls %}" + body + between + "{% endfor %}"


def each_argument(body, separator=""):
    between = "{{ '' if loop.last else '" + separator + "' }}"
    return "{% for k, v in c.arguments.items() %}" + body + between + "{% endfor %}"


def deepseek(name):
    return "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"


THINK = "<think>", "</think>"
TOOL_CALL = "<tool_call>", "</tool_call>"
ARGUMENTS = "{{ c.arguments | tojson }}"
ENVELOPE = '{"name": "{{ c.name }}", "arguments": ' + ARGUMENTS + "}"
JSON_LIST = "[" + each_call(ENVELOPE, ", ") + "]"
KEYWORDS = "{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")"
PYTHON_KEYWORDS = "{{ c.name }}(" + each_argument("{{ k }}={{ '%r' % (v,) }}", ", ") + ")"
GLM_VALUE = "<arg_value>{{ v if v is string else v | tojson }}</arg_value>"
GLM_TOKENS = (*THINK, *TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
QWEN_ARGUMENT = "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
DEEPSEEK_TOKENS = (
    *THINK,
    *map(deepseek, ["calls begin", "calls end", "call begin", "call end", "sep"]),
)
ONE_CALL = "{% if calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
NINE_CHARACTERS = "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('id') }}{% endif %}"


def deepseek_calls(body, separator=""):
    call = deepseek("call begin") + body + deepseek("call end")
    return deepseek("calls begin") + each_call(call, separator) + deepseek("calls end")


TEMPLATES = {
    "qwen3": Family(
        "hermes",
        each_call(f"<tool_call>\n{ENVELOPE}\n</tool_call>", "\n"),
        THINK + TOOL_CALL,
        THINK,
    ),
    "qwen3.5": Family(
        "qwen3_xml",
        each_call(
            "<tool_call>\n<function={{ c.name }}>\n"
            + each_argument(QWEN_ARGUMENT + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        THINK + TOOL_CALL,
        THINK,
    ),
    "gemma4": Family(
        "gemma4",
        each_call("<|tool_call>call:{{ c.name }}{{ gemma(c.arguments) }}<tool_call|>"),
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        ("<|channel>thought\n", "<channel|>"),
    ),
    "gpt-oss": Family(
        "openai",
        "{% set c = calls[0] %}<|channel|>commentary to=functions.{{ c.name }} "
        f"<|constrain|>json<|message|>{ARGUMENTS}",
        ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "{% if m.tool_calls %}<|channel|>commentary<|message|>{{ m.content }}<|end|>"
        "<|start|>assistant{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
    "glm4.5": Family(
        "glm45",
        each_call(
            "<tool_call>{{ c.name }}\n"
            + each_argument("<arg_key>{{ k }}</arg_key>\n" + GLM_VALUE + "\n")
            + "</tool_call>",
            "\n",
        ),
        GLM_TOKENS,
        THINK,
    ),
    "glm4.7": Family(
        "glm47",
        each_call(
            "<tool_call>{{ c.name }}"
            + each_argument("<arg_key>{{ k }}</arg_key>" + GLM_VALUE)
            + "</tool_call>"
        ),
        GLM_TOKENS,
        THINK,
    ),
    # This one takes the arguments only as text.
    "deepseek-v3": Family(
        "deepseek_v3",
        deepseek_calls(
            "function" + deepseek("sep") + "{{ c.name + '\n```json\n' + c.arguments }}\n```", "\n"
        ),
        DEEPSEEK_TOKENS,
        THINK,
    ),
    "deepseek-v3.1": Family(
        "deepseek_v31",
        deepseek_calls("{{ c.name }}" + deepseek("sep") + ARGUMENTS),
        DEEPSEEK_TOKENS,
        THINK,
    ),
    "llama3": Family(
        "llama3_json",
        "{# ipython #}" + ONE_CALL + each_call(ENVELOPE.replace('"arguments"', '"parameters"')),
        ("<|python_tag|>",),
    ),
    "llama4": Family(
        "llama4_pythonic", "{# <|header_start|>ipython #}[" + each_call(KEYWORDS, ", ") + "]"
    ),
    "lfm2": Family(
        "lfm2",
        "<|tool_call_start|>[" + each_call(PYTHON_KEYWORDS, ", ") + "]<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    # Its thought's tags are ordinary text.
    "olmo3": Family(
        "olmo3",
        "{# <functions> #}<function_calls>" + each_call(KEYWORDS, "\n") + "</function_calls>",
        ("<function_calls>", "</function_calls>"),
        THINK,
    ),
    "mistral-nemo": Family(
        "mistral", NINE_CHARACTERS + "[TOOL_CALLS]" + JSON_LIST, ("[TOOL_CALLS]",)
    ),
    "ministral": Family(
        "mistral",
        each_call("[TOOL_CALLS]{{ c.name }}[ARGS]" + ARGUMENTS),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        ("[THINK]", "[/THINK]"),
    ),
    "nemotron": Family("nemotron_json", f"<TOOLCALL>{JSON_LIST}</TOOLCALL>", (), THINK),
    # These two leave it to the server to write an earlier reply's calls.
    "granite3": Family("granite", "{# <|start_of_role|> <|tool_call|> #}", ("<|tool_call|>",)),
    "phi4-mini": Family(
        "phi4_mini_json", "{# <|tool|> <|/tool|> #}", ("<|tool_call|>", "<|/tool_call|>")
    ),
}
