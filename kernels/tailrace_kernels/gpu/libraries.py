"""Attention by cuDNN, FlashAttention-3 or FlashInfer, over the same cache as our own kernels."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tailrace_kernels.chunks import BatchLimits, Chunks, Ints
from tailrace_kernels.copies import upload
from tailrace_kernels.gpu.work_lists import count_up
from tailrace_kernels.ops import BackendError, Batch, PagedCache, dtype_name
from tailrace_kernels.params import Attention

FLASHINFER_WORKSPACE_BYTES = 256 << 20
MIN_CUDNN_VERSION = 92400  # the first with causal attention over a cache


class LibraryAttention(ABC):
    """It takes queries that are rotated already, and a cache that holds the whole batch."""

    name: ClassVar[str]  # the value of --attention-backend
    module: ClassVar[str]
    needs: ClassVar[str]
    head_dims: ClassVar[range | tuple[int, ...]]
    has_windows_and_caps: ClassVar[bool] = True
    can_capture: ClassVar[bool] = True

    def __init__(self, arch: int) -> None:
        try:
            self._library = import_module(self.module)
        except ImportError as error:
            raise self._refusal(f"needs {self.needs} ({error})") from error
        if not self._can_run(arch):
            raise self._refusal(f"needs {self.needs}")

    def __call__(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        self.check(layer, q.dtype, cache.blocks.dtype)
        num_ahead, _ = batch.seen_by(layer)
        if num_ahead is not None:
            raise self._refusal("is not supported with images whose tokens see each other")
        return self._attend(q.unflatten(1, (layer.num_heads, -1)), layer, cache, batch).flatten(1)

    def check(self, layer: Attention, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        is_lacking = {
            "latent attention": layer.latent_dim,
            "attention sinks": layer.sinks is not None,
            "a sliding window": layer.sliding_window and not self.has_windows_and_caps,
            "soft-capped scores": layer.soft_cap and not self.has_windows_and_caps,
            f"heads of {layer.head_dim} dims": layer.head_dim not in self.head_dims,
            "float32": dtype == torch.float32,
            f"a KV cache of {dtype_name(kv_dtype)}": kv_dtype != dtype,
        }
        for feature, lacks in is_lacking.items():
            if lacks:
                raise self._refusal(f"is not supported with {feature}")

    def _refusal(self, reason: str) -> BackendError:
        return BackendError(f"--attention-backend {self.name} {reason}: use TRITON_ATTN")

    @abstractmethod
    def _can_run(self, arch: int) -> bool: ...

    @abstractmethod
    def _attend(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        """`q` and the result are [tokens, heads, dim]."""


@dataclass(frozen=True)
class SequencePlanner:
    """Lists each chunk's first token, its row and its keys. Spare entries are empty chunks."""

    def shape(self, limits: BatchLimits) -> tuple[int, ...]:
        return limits.count_chunks() + 1, 3

    def has_work(self, largest_size: int) -> bool:
        return largest_size > 0

    def fill(self, work: Ints, chunks: Chunks) -> None:
        columns = [chunks.first_tokens, chunks.rows, chunks.starts + chunks.sizes]
        work[: len(chunks.rows)] = np.array(columns).T
        work[len(chunks.rows) :, 0] = chunks.sizes.sum()


def sequences(cache: PagedCache, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the chunks' borders among the queries, their numbers of keys and their blocks."""
    work = batch.get_work_lists().get(SequencePlanner(), len(batch.rows))
    borders, rows, lengths = work.T.contiguous()
    return borders, lengths[:-1].clone(), cache.block_tables.index_select(0, rows[:-1])


def slots_before_heads(cache: PagedCache) -> tuple[Tensor, ...]:
    """Return views of the keys and of the values, as [blocks, slots, KV heads, dim]."""
    return cache.blocks.transpose(2, 3).unbind(1)


def keys_to_the_left(layer: Attention) -> int:
    return layer.sliding_window - 1 if layer.sliding_window else -1


class CudnnAttention(LibraryAttention):
    name = "CUDNN"
    module = "torch.nn.attention.varlen"
    needs = "torch 2.16, cuDNN 9.24 and compute capability 9 or 10"
    head_dims = range(8, 129, 8)
    has_windows_and_caps = False

    def _can_run(self, arch: int) -> bool:
        is_paged = "block_table" in inspect.signature(self._library.varlen_attn).parameters
        version = torch.backends.cudnn.version() if torch.cuda.is_available() else None
        return is_paged and arch // 10 in (9, 10) and (version or 0) >= MIN_CUDNN_VERSION

    def _attend(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        keys, values = slots_before_heads(cache)
        block_size = keys.shape[1]
        if block_size.bit_count() != 1:
            raise self._refusal(f"is not supported with --block-size {block_size}")
        borders, lengths, block_tables = sequences(cache, batch)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out: Tensor = self._library.varlen_attn(
                query=q,
                key=keys,
                value=values,
                cu_seq_q=borders,
                cu_seq_k=None,
                max_q=len(q),
                max_k=block_tables.shape[1] * block_size,
                scale=layer.scale,
                window_size=(-1, 0),
                enable_gqa=True,
                seqused_k=lengths,
                block_table=block_tables,
            )
        return out


class FlashAttention3(LibraryAttention):
    name = "FLASH_ATTN"
    module = "flash_attn_interface"
    needs = "FlashAttention-3 and compute capability 8 or 9"
    head_dims = range(8, 257, 8)

    def _can_run(self, arch: int) -> bool:
        return arch // 10 in (8, 9)

    def _attend(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        borders, lengths, block_tables = sequences(cache, batch)
        out: Tensor = self._library.flash_attn_with_kvcache(
            q,
            *slots_before_heads(cache),
            cache_seqlens=lengths,
            page_table=block_tables,
            cu_seqlens_q=borders,
            max_seqlen_q=len(q),
            softmax_scale=layer.scale,
            causal=True,
            window_size=(keys_to_the_left(layer), 0),
            softcap=layer.soft_cap or 0.0,
        )
        return out


class FlashInferAttention(LibraryAttention):
    name = "FLASHINFER"
    module = "flashinfer"
    needs = "the flashinfer-python package, which is the extra tailrace[flashinfer]"
    head_dims = (64, 128, 256)
    can_capture = False  # it plans each step on the host, and waits for the device to do so

    def __init__(self, arch: int) -> None:
        super().__init__(arch)
        self._workspace: Tensor | None = None
        # Layers that are alike share a wrapper, and the plan that it made for a step's chunks.
        self._wrappers: dict[Hashable, Any] = {}
        self._planned: dict[Hashable, Chunks] = {}

    def _can_run(self, arch: int) -> bool:
        return True

    def _attend(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        options = {
            "num_qo_heads": layer.num_heads,
            "num_kv_heads": layer.num_kv_heads,
            "head_dim_qk": layer.head_dim,
            "page_size": cache.blocks.shape[3],
            "causal": True,
            "sm_scale": layer.scale,
            "window_left": keys_to_the_left(layer),
            "logits_soft_cap": layer.soft_cap,
            "q_data_type": q.dtype,
        }
        kind = cache.block_tables.data_ptr(), *options.values()
        if self._workspace is None:
            self._workspace = q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
        if kind not in self._wrappers:
            make_wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper
            self._wrappers[kind] = make_wrapper(self._workspace, kv_layout="HND")
        chunks = batch.get_work_lists().chunks
        if self._planned.get(kind) is not chunks:
            self._wrappers[kind].plan(**compressed_block_tables(chunks, cache), **options)
            self._planned[kind] = chunks
        out: Tensor = self._wrappers[kind].run(q, cache.blocks.unbind(1))
        return out


def compressed_block_tables(chunks: Chunks, cache: PagedCache) -> dict[str, Tensor]:
    """Return the chunks' blocks end to end, with the borders that FlashInfer needs."""
    device = cache.blocks.device
    last_blocks, last_slots = np.divmod(chunks.starts + chunks.sizes - 1, cache.blocks.shape[3])
    counts = last_blocks + 1
    rows, columns = upload([chunks.rows.repeat(counts), count_up(counts)], device)
    return {
        "qo_indptr": upload(np.append(0, chunks.sizes.cumsum()), device),
        "paged_kv_indptr": upload(np.append(0, counts.cumsum()), device),
        "paged_kv_indices": cache.block_tables[rows, columns],
        "paged_kv_last_page_len": upload(last_slots + 1, device),
    }


LIBRARIES: dict[str, type[LibraryAttention]] = {
    CudnnAttention.name: CudnnAttention,
    FlashAttention3.name: FlashAttention3,
    FlashInferAttention.name: FlashInferAttention,
}
