"""The ways in which models set a thought apart from their answer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ThoughtForm:
    """It is stored with a resumable call, so never rename a field, and give a new one a default."""

    opening: str
    closing: str
    # These two are regular expressions, for markers that vary.
    opening_pattern: str = ""
    closing_pattern: str = ""
    # The rest is for a model whose whole reply is a series of messages, as gpt-oss's is.
    bridge: str = ""  # from a thought to the next message
    answer_head: str = ""
    commentary_head: str = ""  # how any other message begins
    framing_pattern: str = ""  # what stands around the answer's text, and is dropped

    @property
    def has_messages(self) -> bool:
        return bool(self.answer_head)

    @property
    def markup(self) -> str:
        """All the text that is the form's own, from which its special tokens are found."""
        patterns = self.opening_pattern, self.closing_pattern, self.framing_pattern
        return " ".join(
            [self.opening, self.closing, *(each.replace("\\", "") for each in patterns)]
        )


THINK = ThoughtForm(opening="<think>", closing="</think>")
HARMONY = ThoughtForm(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    bridge="<|start|>assistant",
    answer_head="<|channel|>final<|message|>",
    commentary_head="<|channel|>commentary",
    framing_pattern=(
        r"<\|start\|>assistant|<\|end\|>"
        r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)? ?\w{0,16}<\|message\|>"
    ),
)
# By vLLM's name for the parser.
THOUGHT_FORMATS = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "gemma4": ThoughtForm(opening="<|channel>thought\n", closing="<channel|>"),
    "glm45": THINK,
    "glm47": THINK,
    "granite": ThoughtForm(opening="Here is my thought process:", closing="Here is my response:"),
    "mistral": ThoughtForm(opening="[THINK]", closing="[/THINK]"),
    "nemotron_v3": THINK,
    "olmo3": THINK,
    "openai_gptoss": HARMONY,
    "qwen3": THINK,
}
# A template has the first of these formats whose text it holds.
THOUGHT_FORMAT_SIGNS = {
    "openai_gptoss": "<|channel|>analysis",
    "gemma4": "<|channel>",
    "mistral": "[THINK]",
    "granite": "Here is my thought process:",
    "qwen3": "think>",
}
