"""Compiles the registry's Protobuf schemas into descriptors."""

import base64
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import google.protobuf
import google.type
from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from tailrace_gateway.pipelines.formats.codec import SchemaText

MAIN_FILE = "tailrace-schema.proto"
PROTOC_SECONDS = 60


def load_file(schema: SchemaText) -> tuple[FileDescriptorProto, DescriptorPool]:
    """Return the schema's own file, and a pool with it and all that it imports. It blocks."""
    files = {file.name: file for file in built_in_files()}
    for name, text in {**schema.references, MAIN_FILE: schema.text}.items():
        if name not in files:
            files[name] = parse(name, text, files)
    pool = DescriptorPool()
    added = set()

    def add(name: str) -> None:
        if name not in added:
            added.add(name)
            for imported in files[name].dependency:
                add(imported)
            pool.Add(files[name])

    add(MAIN_FILE)
    return files[MAIN_FILE], pool


def built_in_files() -> Iterator[FileDescriptorProto]:
    """The files that a schema may import without a reference."""
    modules: list[Any] = [meta_pb2, decimal_pb2]
    for package in google.protobuf, google.type:
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if found.name.endswith("_pb2"):
                modules.append(import_module(found.name))
    for module in modules:
        yield FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def parse(name: str, text: str, known: dict[str, FileDescriptorProto]) -> FileDescriptorProto:
    """A registry holds source, or else a descriptor in base64, which has no semicolon."""
    if ";" in text:
        file = run_protoc(text, known)
    else:
        file = FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    file.name = name
    return file


def run_protoc(text: str, known: dict[str, FileDescriptorProto]) -> FileDescriptorProto:
    """No name from the registry becomes a path, since the imports go in as descriptors."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / MAIN_FILE).write_text(text, encoding="utf-8")
        (folder / "in").write_bytes(FileDescriptorSet(file=known.values()).SerializeToString())
        options = "--proto_path=.", "--descriptor_set_in=in", "--descriptor_set_out=out"
        answer = subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *options, MAIN_FILE],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=PROTOC_SECONDS,
            check=False,
        )
        if answer.returncode:
            raise ValueError(answer.stderr)
        return FileDescriptorSet.FromString((folder / "out").read_bytes()).file[0]
