"""Turns a conversation into a prompt with the model's chat templates."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tailrace_gateway.frontend.formats.calls import PLAIN_LIST
from tailrace_gateway.frontend.formats.detection import find_format
from tailrace_gateway.frontend.input.chat import Chat, Message
from tailrace_gateway.frontend.templates.content_forms import ContentForms, Conversation
from tailrace_gateway.frontend.templates.histories import Histories
from tailrace_gateway.frontend.templates.tool_lists import PROBE_TOOL, ToolLists
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import RequestError, StartupError, first_line

# Arguments of apply_chat_template itself, which a caller's template variables must not reach.
RESERVED_ARGUMENTS = frozenset(
    [
        "self",
        "conversation",
        "conversations",
        "messages",
        "tools",
        "documents",
        "chat_template",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
        "add_generation_prompt",
        "continue_final_message",
    ]
)
DEFAULT = "default"
TOOL_USE = "tool_use"

PlaceImages = Callable[[Conversation, ContentForms], Conversation]


class ChatTemplates:
    """As in Transformers, a chat with tools takes the template named tool_use if there is one."""

    def __init__(self, tokenizer: Any, override: str | None, settings: FrontendSettings) -> None:
        self._tokenizer = tokenizer
        self._default_variables = settings.json_object("default_chat_template_kwargs")
        self._hides_unusable_tools = settings.exclude_tools_when_tool_choice_none
        reserved = RESERVED_ARGUMENTS & self._default_variables.keys()
        if reserved:
            raise StartupError(f"--default-chat-template-kwargs may not set {min(reserved)}")
        templates = override or tokenizer.chat_template or {}
        if not isinstance(templates, dict):
            templates = {DEFAULT: templates}
        self._sources = {name: templates[name] for name in (DEFAULT, TOOL_USE) if name in templates}
        self._names_developer = bool(re.search("[\"']developer[\"']", self.source))
        self._reads_documents = bool(re.search(r"\bdocuments\b", self.source))
        self.reply_format = find_format(
            self.source,
            getattr(tokenizer, "response_template", None),
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
        )
        writable = (form for form in self.reply_format.calls if form.syntax != "template")
        call_form = next(writable, None)
        # These two are by whether there are tools.
        self._forms: dict[bool, ContentForms] = {}
        self._histories: dict[bool, Histories] = {}
        for tools in None, [PROBE_TOOL]:
            render = partial(self.apply, tools=tools)
            self._forms[bool(tools)] = ContentForms(render, settings.chat_template_content_format)
            self._histories[bool(tools)] = Histories(
                render, self._forms[bool(tools)], call_form or PLAIN_LIST
            )
        self._tools = ToolLists(self.apply, self._forms[True], call_form)

    @property
    def source(self) -> str:
        return "\n".join(self._sources.values())

    @property
    def shows_tools(self) -> bool:
        return self._tools.are_shown

    def forms(self, *, with_tools: bool = False) -> ContentForms:
        return self._forms[with_tools]

    def render(self, chat: Chat, place_images: PlaceImages | None = None) -> str:
        reserved = RESERVED_ARGUMENTS & chat.chat_template_kwargs.keys()
        if reserved:
            raise RequestError(
                f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs"
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true",
                "continue_final_message",
            )
        opens_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
        messages = chat.messages if self._names_developer else without_developer(chat.messages)
        if chat.documents and not self._reads_documents:
            raise RequestError(
                "this model's chat template does not read documents: put them in a message",
                "documents",
            )
        tools = [self._tools.for_template(tool) for tool in chat.tools]
        if self._hides_unusable_tools and chat.tool_choice == "none":
            tools = []
        if tools:
            messages = self._tools.show_if_hidden(messages, tools)
        variables = self._default_variables | effort_variables(chat.reasoning_effort)
        conversation = self._histories[bool(tools)].adapt(messages)
        if place_images:
            conversation = place_images(conversation, self._forms[bool(tools)])
        return self.apply(
            conversation,
            documents=chat.documents or None,
            tools=tools or None,
            add_generation_prompt=opens_reply,
            continue_final_message=chat.continue_final_message,
            **variables | chat.chat_template_kwargs,
        )

    def apply(self, conversation: Conversation, /, **arguments: Any) -> str:
        name = TOOL_USE if arguments.get("tools") and TOOL_USE in self._sources else DEFAULT
        if name not in self._sources:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or serve it with "
                "--chat-template",
                "messages",
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation, chat_template=self._sources[name], tokenize=False, **arguments
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = "the chat template refused the messages"
            raise RequestError(f"{cause}: {first_line(error)}", "messages", cause=cause) from error
        return text


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Templates have different names for the switch that turns thinking on."""
    if effort is None:
        return {}
    thinks = effort != "none"
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}


def without_developer(messages: list[Message]) -> list[Message]:
    """Make each developer message a system message. Many templates take only one of those."""
    result: list[Message] = []
    last_role = ""
    for message in messages:
        roles = {last_role, message.role}
        if "developer" in roles and roles <= {"developer", "system"}:
            joined = f"{result.pop().content}\n\n{message.content}"
            result.append(Message(role="system", content=joined))
        elif message.role == "developer":
            result.append(message.model_copy(update={"role": "system"}))
        else:
            result.append(message)
        last_role = message.role
    return result


def with_processors_template(checkpoint: Checkpoint, own: Any) -> Any:
    """Older models that read images keep a template for them apart from the tokenizer's own."""
    is_multimodal = "vision_config" in read_json(checkpoint.config_path)
    if not is_multimodal or (checkpoint.tokenizer_folder / "chat_template.jinja").is_file():
        return own
    path = checkpoint.tokenizer_folder / "chat_template.json"
    template = read_json(path).get("chat_template") if path.is_file() else None
    if not template or template == own or isinstance(own, dict):
        return own
    is_better_for_tools = own and "tools" in own and "tools" not in template
    return {DEFAULT: template, TOOL_USE: own} if is_better_for_tools else template


def read_template(template: str | None) -> str | None:
    """--chat-template holds either a template or the path of a file with one."""
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--chat-template must be a Jinja template or a UTF-8 file that holds one ({error})"
        ) from error
