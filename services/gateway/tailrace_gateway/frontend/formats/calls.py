"""The forms in which models write tool calls. Parsers, grammars and histories all follow them."""

from dataclasses import dataclass, replace
from typing import Literal

NAME = "{name}"  # stands for a tool's or an argument's name

Syntax = Literal[
    "envelope",  # {"name": "f", "arguments": {"a": 1}}
    "json",  # {"a": 1}
    "gemma",  # {a:1}, with strings between GEMMA_QUOTEs
    "python",  # (a=1)
    "tagged",  # each argument between `ArgumentTags`, with a string as it is
    "template",  # whatever the checkpoint's response_template says
]
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    head: str
    tail: str
    padding: str = ""  # on both sides of a value
    separator: str = ""  # after each argument


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """A reply's calls are `opening`, then `head` ARGUMENTS `tail` for each, and then `closing`.

    The parser takes any whitespace, or none, where these have some. A form is stored with a
    resumable call, so never rename a field, and give a new one a default.
    """

    syntax: Syntax
    opening: str = ""
    head: str = ""
    tail: str = ""
    separator: str = ""
    closing: str = ""
    is_list: bool = False  # The calls stand between brackets, with commas between them.
    head_pattern: str = ""  # a regular expression, for a head that varies in more than whitespace
    tail_pattern: str = ""
    arguments_key: str = "arguments"  # of an envelope
    tags: ArgumentTags | None = None
    sign: str = ""  # Of a format's forms, a model writes the first whose sign is in its template.
    is_single: bool = False  # A reply can hold only one call.
    stop_token: str = ""  # It ends a reply with calls, even if the model's config leaves it out.

    @property
    def is_marked(self) -> bool:
        """With no marker, text that looks like a call is one only if it names a known tool."""
        return bool(self.opening or self.head.replace(NAME, ""))

    @property
    def markup(self) -> str:
        """All the text that is the form's own, from which its special tokens are found."""
        texts = [self.opening, self.head, self.tail, self.closing]
        texts += [each.replace("\\", "") for each in (self.head_pattern, self.tail_pattern)]
        if self.tags:
            texts += [self.tags.head, self.tags.tail]
        if self.syntax == "gemma":
            texts.append(GEMMA_QUOTE)
        return " ".join(texts)


def json_list(opening: str, closing: str = "") -> CallForm:
    return CallForm(syntax="envelope", opening=opening, closing=closing, is_list=True)


def python_list(opening: str, closing: str = "") -> CallForm:
    return CallForm(syntax="python", opening=opening, head=NAME, closing=closing, is_list=True)


# A grammar can make any model write these two.
PLAIN_LIST = json_list("")
PLAIN_ARGUMENTS = CallForm(syntax="json", is_single=True)

HERMES = CallForm(syntax="envelope", head="<tool_call>\n", tail="\n</tool_call>", separator="\n")
LLAMA = CallForm(syntax="envelope", separator="; ", arguments_key="parameters")
QWEN_XML = CallForm(
    syntax="tagged",
    head=f"<tool_call>\n<function={NAME}>\n",
    head_pattern=rf"(?:<tool_call>\s{{0,32}})?<function={NAME}>",  # Qwen3-Coder often skips a tag.
    tags=ArgumentTags(
        head=f"<parameter={NAME}>", tail="</parameter>", padding="\n", separator="\n"
    ),
    tail="</function>\n</tool_call>",
    separator="\n",
)
GLM_TAGS = ArgumentTags(head=f"<arg_key>{NAME}</arg_key>\n<arg_value>", tail="</arg_value>")
GLM_4_5 = CallForm(
    syntax="tagged",
    head=f"<tool_call>{NAME}\n",
    tags=replace(GLM_TAGS, separator="\n"),
    tail="</tool_call>",
    separator="\n",
)
GLM_4_7 = CallForm(
    syntax="tagged",
    head=f"<tool_call>{NAME}",
    tags=replace(GLM_TAGS, head=GLM_TAGS.head.replace("\n", "")),
    tail="</tool_call>",
    sign="</arg_key><arg_value>",
)
GEMMA_4 = CallForm(
    syntax="gemma",
    head=f"<|tool_call>call:{NAME}",
    tail="<tool_call|>",
    stop_token="<|tool_response>",
)
HARMONY = CallForm(
    syntax="json",
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    # The recipient may stand before the channel or after it.
    head_pattern=(
        rf"(?:<\|channel\|>\w{{1,16}})? to=(?:functions\.)?{NAME}"
        r"(?:<\|channel\|>\w{1,16})? ?(?:<\|constrain\|>)? ?\w{0,16}<\|message\|>"
    ),
    is_single=True,
    stop_token="<|call|>",
)
MISTRAL = CallForm(
    syntax="json",
    head=f"[TOOL_CALLS]{NAME}[ARGS]",
    head_pattern=rf"\[TOOL_CALLS\]\s{{0,32}}{NAME}(?:\[CALL_ID\]\w{{1,64}})?(?:\[ARGS\])?",
    sign="[ARGS]",
)
# DeepSeek's tokens have full-width bars.
DEEPSEEK_TAG = "<\uff5ctool\u2581{}\uff5c>".format
DEEPSEEK_V3_1 = CallForm(
    syntax="json",
    opening=DEEPSEEK_TAG("calls\u2581begin"),
    head=DEEPSEEK_TAG("call\u2581begin") + NAME + DEEPSEEK_TAG("sep"),
    tail=DEEPSEEK_TAG("call\u2581end"),
    closing=DEEPSEEK_TAG("calls\u2581end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    head=DEEPSEEK_TAG("call\u2581begin") + f"function{DEEPSEEK_TAG('sep')}{NAME}\n```json\n",
    tail=f"\n```{DEEPSEEK_V3_1.tail}",
    separator="\n",
)
OLMO_3 = CallForm(
    syntax="python",
    opening="<function_calls>",
    head=NAME,
    separator="\n",
    closing="</function_calls>",
)

HERMES_FORMS = HERMES, json_list("<tool_call>", "</tool_call>")
LLAMA_FORMS = LLAMA, replace(LLAMA, opening="<|python_tag|>")
PYTHON_FORMS = python_list(""), python_list("<|python_start|>", "<|python_end|>")
# By vLLM's name for the parser. vLLM has none for Nemotron's JSON, so that name is NVIDIA's.
TOOL_FORMATS: dict[str, tuple[CallForm, ...]] = {
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V3_1,),
    "gemma4": (GEMMA_4,),
    "glm45": (GLM_4_7, GLM_4_5),
    "glm47": (GLM_4_7, GLM_4_5),
    "granite": (json_list("<|tool_call|>"), json_list("<tool_call>"), PLAIN_LIST),
    "granite4": HERMES_FORMS,
    "hermes": HERMES_FORMS,
    "lfm2": (python_list("<|tool_call_start|>", "<|tool_call_end|>"),),
    "llama3_json": LLAMA_FORMS,
    "llama4_json": LLAMA_FORMS,
    "llama4_pythonic": PYTHON_FORMS,
    "mistral": (
        MISTRAL,
        json_list("[TOOL_CALLS]"),
        CallForm(syntax="envelope", head="[TOOL_CALLS]"),
    ),
    "nemotron_json": (json_list("<TOOLCALL>", "</TOOLCALL>"),),
    "olmo3": (OLMO_3,),
    "openai": (HARMONY,),
    "phi4_mini_json": (
        json_list("<|tool_call|>", "<|/tool_call|>"),
        json_list("functools"),
        PLAIN_LIST,
    ),
    "pythonic": PYTHON_FORMS,
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
}
# A template has the first of these formats whose texts it all holds.
TOOL_FORMAT_SIGNS = [
    ("openai", ["<|channel|>commentary"]),
    ("gemma4", ["<|tool_call>"]),
    ("glm45", ["<arg_key>"]),
    ("qwen3_xml", ["<tool_call>", "<function="]),
    ("deepseek_v3", [DEEPSEEK_V3.opening, "```json"]),
    ("deepseek_v31", [DEEPSEEK_V3_1.opening]),
    ("lfm2", ["<|tool_call_start|>"]),
    ("lfm2", ["List of tools: ", "<|im_start|>"]),
    ("olmo3", [OLMO_3.opening, "<functions>"]),
    ("nemotron_json", ["<TOOLCALL>"]),
    ("granite", ["<|start_of_role|>", "<|tool_call|>"]),
    ("hermes", ["<tool_call>"]),
    ("mistral", ["[TOOL_CALLS]"]),
    ("llama4_pythonic", ["<|header_start|>", "ipython"]),
    ("llama3_json", ["ipython"]),
    ("phi4_mini_json", ["<|tool|>", "<|/tool|>"]),
]
