"""The Triton kernels on each format of quantized matrix, against the reference."""

import torch

from tailrace_kernels.params import Routing
from tailrace_kernels.quantized_weight import stack_rows
from tailrace_kernels.reference import ReferenceOps
from tests.gpu.target import TOLERANCES, assert_close
from tests.kernels.cases import ints
from tests.kernels.formats import random_quantized

reference = ReferenceOps()


def check_format(target, dtype, name):
    """Each number of tokens takes another path. The last block and the last piece are short."""
    outputs, inputs = target.pick((1000, 4256), (24, 608))
    weight = random_quantized(name, outputs, inputs, dtype)
    bias = torch.randn(outputs).to(dtype).float()
    x = torch.randn(130, inputs).to(dtype)
    want = x.float() @ weight.restore().T + bias
    errors = []
    ops = target.ops()
    packed = ops.pack(weight, bias)
    for tokens in target.pick([1, 17, 130], [2, 130]):
        got = ops.linear(x[:tokens].to(target.device), packed)
        errors.append(assert_close(got, want[:tokens], TOLERANCES[dtype], by_row=True))

    ids = ints([outputs - 1, 0, 7])
    rows = ops.embed(ids.to(target.device), packed)
    # A weight is rounded only once, to the model's type. Few come out on the other side of a tie.
    assert_close(rows, weight.restore()[ids].to(dtype), TOLERANCES[dtype] / 20)
    return {"error": max(errors)}


def check_mixed_experts(target, dtype):
    """The gate and the up projection have two formats, and the down projection its own order."""
    count, width, inner = target.pick((8, 1024, 416), (3, 160, 48))
    names = "Q6_K", "column scales"
    ups = [
        stack_rows([random_quantized(name, inner, width, dtype) for name in names])
        for _ in range(count)
    ]
    downs = [random_quantized("GPTQ 8 desc_act", width, inner, dtype) for _ in range(count)]
    x = torch.randn(5, width).to(dtype)
    logits = torch.randn(5, count)

    def run(ops, tokens=slice(None)):
        up = ops.stack([ops.pack(each, activation="swiglu") for each in ups])
        down = ops.stack([ops.pack(each) for each in downs])
        own_x = x[tokens].to(ops.device, ops.activation_dtype(dtype))
        return ops.experts(own_x, logits[tokens].to(ops.device), Routing(top_k=2), up, down)

    ops = target.ops(deterministic=True)
    got = run(ops)
    assert torch.equal(run(ops, slice(3, 4)), got[3:4])
    return {"error": assert_close(got, run(reference), 1.5 * TOLERANCES[dtype], by_row=True)}
