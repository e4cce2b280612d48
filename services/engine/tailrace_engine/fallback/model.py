"""Makes one of Transformers' models look like a `Model`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tailrace_engine.fallback import attention
from tailrace_engine.fallback.attention import ForwardPass, UnsupportedError
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Batch, Ops, PagedCache
from tailrace_shared.errors import StartupError


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`, so that our kernels do most of the model's work."""

    def __init__(self, ops: Ops[Any], packed: Any) -> None:
        super().__init__()
        self._ops = ops
        self._packed = packed

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self._ops.linear(rows, self._packed).view(*x.shape[:-1], -1)


class TransformersModel:
    can_capture = False
    mtp_head = None

    def __init__(self, model: Any, ops: Ops[Any], max_positions: int) -> None:
        self.ops = ops
        self.shard = Shard()
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.max_positions = max_positions
        self._model = model
        self._decoder = model.get_decoder()
        attention.register()
        model.set_attn_implementation(attention.IMPLEMENTATION)

        zeros = torch.zeros(1, dtype=torch.int32, device=ops.device)
        probe = ForwardPass(ops, Batch(zeros, zeros, zeros), caches=None)
        self._output_class = type(self._run_decoder(probe))
        self.cache_specs = probe.specs
        if not self.cache_specs:
            raise UnsupportedError("has no attention that Transformers lets us replace")

    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        hidden: Tensor = self._run_decoder(ForwardPass(self.ops, batch, caches)).last_hidden_state
        return hidden[0]

    @torch.no_grad()
    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Run the whole model with its decoder bypassed, since many scale or cap their logits."""
        output = self._output_class(last_hidden_state=hidden[None])
        unused_ids = hidden.new_zeros(1, len(hidden), dtype=torch.int64)
        self._decoder.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(input_ids=unused_ids, use_cache=False).logits
        finally:
            del self._decoder.forward
        return logits[0].float().contiguous()

    def set_adapter(self, number: int, source: str | None) -> None:
        raise StartupError("adapters are not supported with a model on Transformers' code")

    @torch.no_grad()
    def _run_decoder(self, forward: ForwardPass) -> Any:
        token = attention.current_pass.set(forward)
        try:
            return self._decoder(
                input_ids=forward.batch.token_ids[None].long(),
                position_ids=forward.batch.positions[None].long(),
                use_cache=False,
            )
        finally:
            attention.current_pass.reset(token)
