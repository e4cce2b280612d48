"""How a subcommand reads its arguments, words its errors and lays out its help."""

import difflib
import json
import logging
import os
import re
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from tailrace.vllm_flags.command_line import CommandLine
from tailrace.vllm_flags.resolve import FlagError, resolve
from tailrace.vllm_flags.table import Kind, keyword
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import flag

log = logging.getLogger(__name__)

COMMON = "Common options"
COMMON_FLAGS = (
    "--host",
    "--port",
    "--api-key",
    "--served-model-name",
    "--max-model-len",
    "--quantization",
    "--gpu-memory-utilization",
    "--tensor-parallel-size",
    "--data-parallel-size",
    "--kafka",
)
MAX_HELP_WIDTH = 100
VLLM_EPILOG = (
    "vLLM's flags work too, and --config FILE.yaml reads flags from a file. Each flag is also a "
    "variable, such as TAILRACE_MAX_MODEL_LEN."
)


class Command(TyperCommand):
    @property
    def options(self) -> list[TyperOption]:
        return [each for each in self.params if isinstance(each, TyperOption)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._warn_of_misspelt_variables()
        try:
            return super().parse_args(ctx, list(args))
        except typer.BadParameter as error:
            option: Any = error.param
            is_given = option and any(each.partition("=")[0] in option.opts for each in args)
            if option and os.environ.get(option.envvar or "") and not is_given:
                error.param_hint = f"the variable {option.envvar}"
            raise

    def invoke(self, ctx: Any) -> Any:
        """Settings name themselves as flags, which misleads if the value came from a variable."""
        try:
            return super().invoke(ctx)
        except StartupError as error:
            named = re.findall(r"--[a-z-]+", str(error))
            sources = [
                f" ({option.opts[0]} comes from the variable {option.envvar})"
                for option in self.options
                if option.opts[0] in named
                and ctx.get_parameter_source(option.name).name == "ENVIRONMENT"
            ]
            raise StartupError(str(error) + "".join(sources)) from error

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Each name has a line to itself, so that none is ever cut."""
        sections: defaultdict[str, list[Any]] = defaultdict(list, {"Arguments": [], COMMON: []})
        for parameter in self.params:
            panel = getattr(parameter, "rich_help_panel", None)
            if not isinstance(parameter, TyperOption):
                sections["Arguments"].append(parameter)
            elif not panel or parameter.opts[0] in COMMON_FLAGS:
                sections[COMMON].append(parameter)
            else:
                sections[f"{panel} options"].append(parameter)
        for title, parameters in sections.items():
            if parameters:
                formatter.write(f"\n{title}:\n")
            for parameter in parameters:
                formatter.write(f"{wrapped(usage_of(parameter), 2)}\n")
                formatter.write(f"{wrapped(help_of(parameter), 6)}\n")

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            formatter.write(f"\n{wrapped(self.epilog, 0)}\n")

    def _warn_of_misspelt_variables(self) -> None:
        """Others with the prefix are for another command, or come from a Kubernetes service."""
        known = [str(option.envvar) for option in self.options if option.envvar]
        for name in os.environ:
            if name.startswith("TAILRACE_") and name not in known:
                for similar in difflib.get_close_matches(name, known, n=1, cutoff=0.93):
                    log.warning("The variable %s has no effect. Did you mean %s?", name, similar)


class VllmCommand(Command):
    """Takes vLLM's flags as well as its own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(each == "-h" or each.partition("=")[0] == "--help" for each in args):
            return super().parse_args(ctx, ["--help"])
        kinds: dict[str, Kind] = {}
        short_names: dict[str, str] = {}
        for option in self.options:
            *shorts, name = sorted(option.opts, key=len)
            kinds[keyword(name)] = kind_of(option)
            short_names |= {keyword(short): keyword(name) for short in shorts}
        try:
            line = CommandLine(args, kinds, short_names)
            flags = resolve(line.flags, kinds, flag)
        except FlagError as error:
            return ctx.fail(str(error))  # type: ignore[no-any-return]
        own = [each for name in flags for each in spell_out(name, flags[name], kinds[name])]
        return super().parse_args(ctx, [*own, "--", *line.positional])


def kind_of(option: TyperOption) -> Kind:
    if option.is_flag:
        return "switches"
    return "lists" if option.multiple else "options"


def spell_out(name: str, value: Any, kind: Kind) -> Iterator[str]:
    if kind == "switches":
        yield flag(name if value else f"no_{name}")
        return
    for each in value if kind == "lists" else [value]:
        yield f"{flag(name)}={each if isinstance(each, str) else json.dumps(each, default=str)}"


def usage_of(parameter: Any) -> str:
    if not isinstance(parameter, TyperOption):
        return str(parameter.metavar)
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar or 'VALUE'}"


def help_of(parameter: Any) -> str:
    text = str(parameter.help)
    descriptor = parameter.type_descriptor
    if descriptor.is_choice:
        text += f" One of: {', '.join(map(str, descriptor.choices))}."
    if parameter.required:
        return f"{text} Required."
    if isinstance(parameter.default, bool):
        return f"{text} Default: {'on' if parameter.default else 'off'}."
    return text if parameter.default in (None, "") else f"{text} Default: {parameter.default}."


def wrapped(text: str, indent: int) -> str:
    return textwrap.fill(
        text,
        width=min(shutil.get_terminal_size().columns, MAX_HELP_WIDTH),
        initial_indent=" " * indent,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
