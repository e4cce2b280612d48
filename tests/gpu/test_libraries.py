"""What we pass to the attention libraries. They need a GPU, so stand-ins take their places here.

A stand-in computes what its library's documentation says, from the same arguments. Only
`make gpu-check` on a GPU runs the libraries themselves.
"""

import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

from tailrace_kernels.gpu.libraries import LIBRARIES, CudnnAttention
from tailrace_kernels.ops import BackendError
from tests.gpu import interpreter
from tests.gpu.stages import kernels, models
from tests.gpu.target import FP8, Target
from tests.gpu.workloads import ATTENTION_LAYERS

TARGET = Target.find(is_rehearsal=True)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@torch.library.custom_op("tests::paged_attention", mutates_args=())
def paged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    borders: torch.Tensor,
    lengths: torch.Tensor,
    tables: torch.Tensor,
    scale: float,
    left: int,
    cap: float,
) -> torch.Tensor:
    """K and V are [blocks, slots, heads, dim]. As one op, it can be part of a recorded graph."""
    assert {borders.dtype, lengths.dtype, tables.dtype} == {torch.int32}
    assert len(borders) - 1 == len(lengths) == len(tables)
    out = torch.zeros_like(q)
    for first, end, length, table in zip(borders, borders[1:], lengths, tables, strict=False):
        keys, values = (
            each[table].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1)
            for each in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[first:end].float(), keys.float()) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
        scores = scores.where((age >= 0) & (age <= (length if left < 0 else left)), -torch.inf)
        out[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.float())
    return out


def varlen_attn(*, block_table, **named):
    inspect.signature(varlen.varlen_attn).bind(block_table=block_table, **named)
    assert (named["window_size"], named["enable_gqa"]) == ((-1, 0), True)
    tensors = (named[name] for name in ("query", "key", "value", "cu_seq_q", "seqused_k"))
    return paged_attention(*tensors, block_table, named["scale"], -1, 0)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, **options
):
    assert (max_seqlen_q, options["causal"], options["window_size"][1]) == (len(q), True, 0)
    return paged_attention(
        *(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, page_table),
        *(options["softmax_scale"], options["window_size"][0], options["softcap"]),
    )


class BatchPrefillWrapper:
    def __init__(self, workspace, kv_layout):
        assert (workspace.dtype, kv_layout) == (torch.uint8, "HND")

    def plan(self, **named):
        self._plan = SimpleNamespace(**named)

    def run(self, q, cache):
        plan = self._plan
        counts = plan.paged_kv_indptr.diff()
        own_blocks = plan.paged_kv_indices.split(counts.tolist())
        return paged_attention(
            q,
            *(each.transpose(1, 2) for each in cache),
            plan.qo_indptr,
            (counts - 1) * plan.page_size + plan.paged_kv_last_page_len,
            torch.nn.utils.rnn.pad_sequence(own_blocks, batch_first=True),
            plan.sm_scale,
            plan.window_left,
            plan.logits_soft_cap or 0,
        )


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    library = SimpleNamespace(
        varlen_attn=varlen_attn,
        flash_attn_with_kvcache=flash_attn_with_kvcache,
        BatchPrefillWithPagedKVCacheWrapper=BatchPrefillWrapper,
    )
    # In sys.modules, Transformers would find the stand-ins too.
    monkeypatch.setattr("tailrace_kernels.gpu.libraries.import_module", lambda _: library)
    monkeypatch.setattr(CudnnAttention, "_can_run", lambda *_: True)
    with interpreter.like_a_gpu():
        yield


@pytest.mark.parametrize(
    ("name", "kind"), [("CUDNN", "128"), ("FLASH_ATTN", "256"), ("FLASHINFER", "256")]
)
def test_a_library_gets_what_gives_the_references_result(name, kind):
    assert kernels.check_library(TARGET, name, kind)["error"] < 0.01


@pytest.mark.parametrize("name", ["FLASH_ATTN", "FLASHINFER"])
def test_a_library_follows_each_step_of_an_engine(name, monkeypatch):
    monkeypatch.setattr(LIBRARIES[name], "head_dims", (16,))
    assert models.check_model(TARGET, "dense", ("graphs", "overlap", name))["error"] < 0.03


@pytest.mark.parametrize(
    ("name", "layer", "kv_dtype", "feature"),
    [
        ("FLASH_ATTN", ATTENTION_LAYERS["latent"], torch.bfloat16, "latent attention"),
        ("FLASH_ATTN", ATTENTION_LAYERS["512"], torch.bfloat16, "heads of 512 dims"),
        ("FLASHINFER", ATTENTION_LAYERS["64"], torch.bfloat16, "attention sinks"),
        ("FLASHINFER", ATTENTION_LAYERS["128"], FP8, "a KV cache of float8_e4m3fn"),
        ("CUDNN", ATTENTION_LAYERS["256"], torch.bfloat16, "a sliding window"),
        ("CUDNN", replace(ATTENTION_LAYERS["128"], soft_cap=9), torch.bfloat16, "soft-capped"),
    ],
)
def test_what_a_library_cannot_do_is_refused_by_name(name, layer, kv_dtype, feature):
    with pytest.raises(BackendError, match=f"{name} is not supported with {feature}.*TRITON_ATTN"):
        LIBRARIES[name](arch=90).check(layer, torch.bfloat16, kv_dtype)
