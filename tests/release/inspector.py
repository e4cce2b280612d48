"""Prints, as JSON, the part of a build's surface that needs no server.

Each build runs this file in its own interpreter, so it imports nothing from the tests.
"""

import contextlib
import dataclasses
import inspect
import io
import itertools
import json
import os
import re
import runpy
import sys
import types
import typing
from importlib import import_module
from importlib.metadata import distribution
from unittest import mock

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

REQUIRED = "(required)"  # as in compare.py
PROTO_MODULES = "tailrace_shared.v1.events_pb2", "tailrace_shared.v1.inference_pb2"
STUB_MODULE = "tailrace_shared.v1.inference_pb2_grpc"
RUNNABLE = "tailrace", *(f"tailrace.entrypoints.openai.{n}" for n in ("api_server", "run_batch"))
MISSING = "/no-such-model"
# Variables that belong to no flag. Each is set so that `serve` refuses to start, and quotes it.
UNUSED_ADDRESS = "http://127.0.0.1:1"
VARIABLE_PROBES = [
    {"TAILRACE_MODEL": "/probe"},
    {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "probe"},
    {"OTEL_EXPORTER_OTLP_ENDPOINT": UNUSED_ADDRESS, "OTEL_EXPORTER_OTLP_PROTOCOL": "probe"},
    {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": UNUSED_ADDRESS,
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "probe",
    },
]


def spellings(hint):
    """Each type that a hint allows, with no unions left and no module named."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return sorted({each for argument in arguments for each in spellings(argument)})
    if origin is typing.Literal:
        return sorted(map(repr, arguments))
    if origin:
        combinations = itertools.product(*map(spellings, arguments))
        return [f"{origin.__name__}[{', '.join(each)}]" for each in combinations]
    return [getattr(hint, "__name__", repr(hint))]


def describe_function(function):
    signature = inspect.signature(function, eval_str=True)
    described = {REQUIRED: []}
    for position, parameter in enumerate(signature.parameters.values()):
        name = parameter.name
        facts = {}
        if parameter.kind is parameter.VAR_POSITIONAL:
            name = "*"
        elif parameter.kind is parameter.VAR_KEYWORD:
            name = "**"
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts["by keyword"] = True
            if parameter.default is parameter.empty:
                described[REQUIRED].append(name)
            else:
                facts["default"] = repr(parameter.default)
        if parameter.annotation is not parameter.empty:
            facts["takes"] = spellings(parameter.annotation)
        described[name] = facts
    if signature.return_annotation not in (signature.empty, None):
        described["(returns)"] = " | ".join(spellings(signature.return_annotation))
    return described


def describe_class(kind):
    if typing.is_typeddict(kind):
        return {"fields": list(kind.__annotations__), REQUIRED: sorted(kind.__required_keys__)}
    described = {"()": describe_function(kind)}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            described[f"{name}()"] = describe_function(function)
    if dataclasses.is_dataclass(kind):
        described["fields"] = [field.name for field in dataclasses.fields(kind)]
    return described


def describe_package(package):
    described = {"__version__": type(package.__version__).__name__}
    for name in package.__all__:
        member = getattr(package, name)
        describe = describe_class if inspect.isclass(member) else describe_function
        described[name] = describe(member)
    return described


def describe_command(command):
    described = {REQUIRED: []}
    arguments = itertools.count(1)
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            names = [f"argument {next(arguments)}"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        facts = {"takes": spellings(parameter.type_descriptor.annotation)}
        # On a command line, one value is also a list of one.
        lists = [each for each in facts["takes"] if each.startswith("list[")]
        facts["takes"] += [each.removeprefix("list[").removesuffix("]") for each in lists]
        if parameter.metavar == "SIZE":
            facts["takes"].append("SIZE")
        if variables := parameter.envvar:
            facts["variables"] = [variables] if isinstance(variables, str) else list(variables)
        if parameter.required:
            described[REQUIRED].append(names[0])
        else:
            facts["default"] = repr(parameter.default)
        described |= dict.fromkeys(names, facts)
    for name, subcommand in getattr(command, "commands", {}).items():
        described[name] = describe_command(subcommand)
    return described


def describe_message(message):
    described = {}
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
        facts = {"number": field.number, "type": kind}
        if field.label == field.LABEL_REPEATED:
            facts["type"] = f"repeated {kind}"
        elif field.proto3_optional:
            facts["type"] = f"optional {kind}"
        elif field.HasField("oneof_index"):
            facts["type"] = f"{kind} in oneof {message.oneof_decl[field.oneof_index].name}"
        described[field.name] = facts
    return described | describe_types(message.nested_type, message.enum_type)


def describe_types(messages, enums):
    described = {message.name: describe_message(message) for message in messages}
    for enum in enums:
        described[enum.name] = {value.name: value.number for value in enum.value}
    return described


def describe_proto(file):
    described = {"package": file.package, **describe_types(file.message_type, file.enum_type)}
    for service in file.service:
        described[service.name] = {
            method.name: {
                "takes": method.input_type,
                "takes a stream": method.client_streaming,
                "returns": method.output_type,
                "returns a stream": method.server_streaming,
            }
            for method in service.method
        }
    return described


def proto_of(module):
    return FileDescriptorProto.FromString(import_module(module).DESCRIPTOR.serialized_pb)


def run_module(module, *arguments, **variables):
    """What `python -m` prints, and the message that it exits with."""
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", [module, *arguments]),
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(printed),
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ending:
            print(ending.code)
    return printed.getvalue()


def describe_entry_points():
    described = {"scripts": [script.name for script in distribution("tailrace").entry_points]}
    for module in RUNNABLE:
        usage = re.search(r"Usage: ([a-z -]+)", run_module(module, "--help", NO_COLOR="1"))
        described[f"python -m {module}"] = usage[1].strip()
    return described


def honoured_variables():
    names = set()
    for probe in VARIABLE_PROBES:
        variables = {"TAILRACE_MODEL": MISSING} | probe
        if "probe" in run_module("tailrace", "serve", "--port=0", **variables):
            names.update(probe)
    return sorted(names)


def llm_keywords(llm, flags):
    """LLM refuses an unknown keyword with TypeError, before it looks for the model."""
    accepted = []
    for flag in flags:
        name = flag.removeprefix("--").replace("-", "_")
        try:
            llm(MISSING, **{name: None})
        except TypeError:
            continue
        except Exception as error:
            if MISSING not in str(error):
                raise
        accepted.append(name)
    return sorted(accepted)


def describe():
    import tailrace
    from tailrace.cli import app  # the only name here that is not public

    commands = describe_command(typer.main.get_command(app))
    stubs = [name for name in dir(import_module(STUB_MODULE)) if "Inference" in name]
    return {
        "python": describe_package(tailrace) | {STUB_MODULE: stubs},
        "LLM keywords": llm_keywords(tailrace.LLM, commands["serve"]),
        "protos": {module: describe_proto(proto_of(module)) for module in PROTO_MODULES},
        "commands": commands,
        "entry points": describe_entry_points(),
        "other variables": honoured_variables(),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
