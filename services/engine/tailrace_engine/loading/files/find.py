"""Lists a checkpoint's tensors, in whichever kind of file they are."""

from tailrace_engine.loading.files.gguf_tensors import read_gguf
from tailrace_engine.loading.files.stored import StoredTensor, read_safetensors
from tailrace_shared.checkpoint import Checkpoint


def find_tensors(checkpoint: Checkpoint) -> list[StoredTensor]:
    if checkpoint.gguf_files:
        return read_gguf(checkpoint)
    return [tensor for path in checkpoint.weight_files() for tensor in read_safetensors(path)]
