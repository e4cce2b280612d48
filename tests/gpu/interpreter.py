"""Makes Triton's interpreter, and torch on a CPU, act enough like a GPU to rehearse the check.

- NumPy has no bfloat16 or fp8, so the interpreter rounds to them wrongly, and computes on their
  bits as if those were integers. Here torch converts them.
- A row of NumPy's product depends on its place in the matrix. Here it is computed in float64.
- Triton 3.6 bounds a loop with `int()` of an array of one value, which newer NumPy refuses.
- A graph replays the launches that it recorded, with the same arguments, and runs no Python.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tailrace_kernels.gpu import graphs

# By Triton's name: torch's type, and the integers in which torch and the interpreter hold its bits.
NARROW_FLOATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}
ORIGINAL = dict(vars(InterpreterBuilder))
PATCH_TENSOR_CLASS = interpreter._patch_lang_tensor


def widened(handle):
    if handle.dtype.scalar.name not in NARROW_FLOATS:
        return handle
    dtype, _ = NARROW_FLOATS[handle.dtype.scalar.name]
    return TensorHandle(torch.tensor(handle.data).view(dtype).float().numpy(), tl.float32)


def narrowed(values, target):
    dtype, bits = NARROW_FLOATS[target.name]
    return TensorHandle(torch.tensor(values).float().to(dtype).view(bits).numpy(), target)


def cast(builder, source, target, rounding=None):
    if target.scalar.name in NARROW_FLOATS:
        return narrowed(widened(source).data, target.scalar)
    return ORIGINAL["cast_impl"](builder, widened(source), target)


def binary_op(builder, left, right, operation):
    if left.dtype.scalar.name not in NARROW_FLOATS:
        return ORIGINAL["binary_op"](builder, left, right, operation)
    return narrowed(operation(widened(left).data, widened(right).data), left.dtype.scalar)


def dot(builder, left, right, sums, *_):
    product = np.matmul(widened(left).data, widened(right).data, dtype=np.float64)
    return TensorHandle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def bfloat16_constant(builder, value):
    return narrowed([value], tl.bfloat16)


def patch_tensor_class(tensor_class, scope):
    PATCH_TENSOR_CLASS(tensor_class, scope)
    scope.set_attr(tensor_class, "__index__", lambda tensor: tensor.handle.data.item())


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, no value may be read while it records, and tensors keep their places."""

    def __init__(self, run):
        super().__init__()
        self._steps = []
        launch = InterpretedFunction.run

        def record_launch(kernel, *arguments, **named):
            self._steps.append(partial(launch, kernel, *arguments, **named))

        with patch.object(InterpretedFunction, "run", record_launch), self:
            run()

    def __call__(self):
        for step in self._steps:
            step()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        assert operation.name() != "aten::_local_scalar_dense", "a graph cannot read a value"
        assert operation.name() != "aten::lift_fresh", "a graph cannot take data from the host"
        step = partial(operation, *arguments, **named or {})
        if operation._schema.is_mutable:
            self._steps.append(step)
            return arguments[0]
        result = step()
        if not operation.is_view and "empty" not in operation.name():
            self._steps.append(partial(compute_into, result, step))
        return result


def compute_into(result, step):
    for old, new in zip(tree_leaves(result), tree_leaves(step()), strict=True):
        old.copy_(new)


def record_graphs(passes, device):
    # The largest pass makes every work list. There is nothing to compile, so it launches nothing.
    with patch.object(InterpretedFunction, "run"):
        passes[max(passes)]()
    return {size: RecordedGraph(run) for size, run in passes.items()}


def patches_for_speed():
    # The interpreter patches Triton anew for each call of a helper, where once a launch will do.
    launch = interpreter.GridExecutor.__call__
    call = InterpretedFunction.__call__
    patched_modules = set()

    def launch_afresh(executor, *arguments, **named):
        patched_modules.clear()
        return launch(executor, *arguments, **named)

    def call_quickly(helper, *arguments, **named):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*arguments, **named)
        patched_modules.add(helper.fn.__module__)
        return call(helper, *arguments, **named)

    # Its checks for overflow are computed even when, as here, they are never asserted.
    builder = interpreter.interpreter_builder
    yield patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
    yield patch.object(interpreter.GridExecutor, "__call__", launch_afresh)
    yield patch.object(InterpretedFunction, "__call__", call_quickly)


@contextmanager
def like_a_gpu():
    methods = {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "binary_op": binary_op,
        "create_dot": dot,
        "get_bf16": bfloat16_constant,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(InterpreterBuilder, create=True, **methods))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor_class))
        stack.enter_context(patch.object(graphs, "record", record_graphs))
        for each in patches_for_speed():
            stack.enter_context(each)
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes compute with anything
        yield
