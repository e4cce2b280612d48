"""A hash of what decides an engine's answers: its weights, their type and their quantization.

Two engines can serve one name, config and tokenizer with other weights. A request that has begun
goes on only at an engine with the same fingerprint. Fingerprints are stored, so the way of
computing them must not change.
"""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tailrace_engine.settings import ROUNDING_METHODS, EngineSettings
from tailrace_shared.checkpoint import Checkpoint, fetch_adapter, read_json
from tailrace_shared.gguf.header import read_header

# Hashing all the weights would be slow, so only evenly spaced pieces of each tensor are read.
PIECES = 16
PIECE_BYTES = 1024
DTYPES = {"float32": "F32", "float": "F32", "float16": "F16", "half": "F16", "bfloat16": "BF16"}
EMBEDDER_FILES = "modules.json", "*sentence*.json", "*_Pooling/config.json", "*_Dense/config.json"


class Fingerprints(NamedTuple):
    base: str
    adapters: dict[str, str]  # of the base with each adapter, by its name


class TensorSummary(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    size: int
    sample: str


def fingerprints(checkpoint: Checkpoint, settings: EngineSettings) -> Fingerprints:
    """They are the same for the hub and a folder, however the weights are split into files."""
    read = read_gguf_tensors if checkpoint.gguf_files else read_tensors
    tensors = sorted(each for path in checkpoint.weight_files() for each in read(path))
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    dtype = DTYPES.get(settings.dtype) or max(sizes, key=sizes.__getitem__, default="dummy")
    modules = [
        json.loads(path.read_bytes())
        for pattern in (EMBEDDER_FILES if checkpoint.has_modules else ())
        for path in sorted(checkpoint.folder.glob(pattern))
    ]
    rounds_cache = settings.kv_cache_dtype.startswith("fp8")
    # A flag that only names the checkpoint's own quantization changes nothing.
    is_rounded = settings.quantization in ROUNDING_METHODS and "F8_E4M3" not in sizes
    quantization = settings.quantization if is_rounded else None
    base = short_hash([tensors, dtype, quantization, rounds_cache, modules])
    adapters = {
        name: adapter_fingerprint(base, source) for name, source in settings.adapters.items()
    }
    return Fingerprints(base, adapters)


def adapter_fingerprint(base: str, source: str) -> str:
    folder = fetch_adapter(source)
    config = read_json(folder / "adapter_config.json")
    tensors = sorted(read_tensors(folder / "adapter_model.safetensors"))
    return short_hash([base, [config, tensors]])


def read_tensors(path: Path) -> list[TensorSummary]:
    """A safetensors file is a header's length, the header, and the data."""
    tensors = []
    with path.open("rb", buffering=0) as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            digest = sample(file, data_start + start, end - start)
            tensors.append(TensorSummary(name, entry["dtype"], entry["shape"], end - start, digest))
    return tensors


def read_gguf_tensors(path: Path) -> list[TensorSummary]:
    tensors = []
    with path.open("rb", buffering=0) as file:
        for name, info in read_header(path).tensors.items():
            digest = sample(file, info.offset, info.size)
            tensors.append(TensorSummary(name, info.type.name, list(info.shape), info.size, digest))
    return tensors


def sample(file: BinaryIO, start: int, size: int) -> str:
    length = min(PIECE_BYTES, size)
    digest = hashlib.sha256()
    for index in range(PIECES):
        file.seek(start + (size - length) * index // (PIECES - 1))
        digest.update(file.read(length))
    return digest.hexdigest()


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
