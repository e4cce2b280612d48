"""Rewrites a recorded GGUF file, with llama.cpp's own Python package."""

import gguf
import numpy as np

from tests.engine.quantized.record import RECORDED

Type = gguf.GGMLQuantizationType


def rewrite(name, target, *, keys=None, change=None, **options):
    """`keys` replace or add metadata, and None removes a key. `change` edits the tensors in place.

    Each tensor is a pair of its data and its type. The options go to the GGUFWriter.
    """
    reader = gguf.GGUFReader(RECORDED / f"{name}.gguf")
    metadata = {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    metadata |= keys or {}
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    if change:
        change(tensors)
    for key, (data, tensor_type) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantize_matrices(tensors):
    """Neighbours get different types, so fused matrices mix them."""
    types = [Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.BF16, Type.MXFP4, Type.Q5_0, Type.Q4_1]
    for index, (key, (data, tensor_type)) in enumerate(tensors.items()):
        if tensor_type == Type.F16 and data.shape[-1] % 32 == 0:
            own_type = types[index % len(types)]
            tensors[key] = gguf.quantize(data.astype(np.float32), own_type), own_type


def quantize_and_restore(tensors):
    quantize_matrices(tensors)
    for key, (data, tensor_type) in tensors.items():
        tensors[key] = gguf.dequantize(data, tensor_type), Type.F32
