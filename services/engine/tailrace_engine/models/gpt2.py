"""GPT-2: learned positions, LayerNorm, GELU, and matrices that are stored transposed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tailrace_engine.layers.attention import AttentionShape, SelfAttention
from tailrace_engine.layers.mlp import MLP
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.rounding import Role
from tailrace_engine.models import family
from tailrace_kernels.ops import Batch, PagedCache


class GPT2Block:
    def __init__(self, config: Any, loader: LayerLoader, index: int) -> None:
        width = config.n_embd
        inner = config.n_inner or 4 * width
        shape = AttentionShape(
            hidden_size=width,
            num_heads=config.n_head,
            num_kv_heads=config.n_head,
            head_dim=width // config.n_head,
        )
        scale = shape.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1

        self.ops = loader.ops
        self.ln_1 = loader.layer_norm("ln_1", width, config.layer_norm_epsilon)
        self.attn = SelfAttention(
            loader.qkv_parallel("attn.c_attn", shape=shape, bias=True),
            loader.paged_attention(shape, scale=scale),
            loader.attention_output("attn.c_proj", shape=shape, bias=True),
        )
        self.cache_spec = self.attn.cache_spec
        self.ln_2 = loader.layer_norm("ln_2", width, config.layer_norm_epsilon)
        self.mlp = MLP(
            loader.column_parallel(
                "mlp.c_fc", inputs=width, outputs=inner, activation="gelu", bias=True
            ),
            loader.row_parallel(
                "mlp.c_proj", inputs=inner, outputs=width, bias=True, role=Role.DOWN
            ),
        )

    def __call__(self, residual: Tensor, update: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        """Each norm first adds the last update to `residual`. Return this block's last update."""
        x = self.ln_1(residual, add=update)
        update = self.attn(x, cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            x = self.ln_2(residual, add=update)
            return self.mlp(x, batch)


class GPT2LMHeadModel(family.CausalLM):
    config_keys = (
        "activation_function",
        "layer_norm_epsilon",
        "n_embd",
        "n_head",
        "n_inner",
        "n_layer",
        "n_positions",
        "scale_attn_by_inverse_layer_idx",
        "scale_attn_weights",
    )
    allowed_values = {"activation_function": family.TANH_GELU}

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        loader = replace(loader, transposed=True)
        width = config.n_embd
        self.h = [
            GPT2Block(config, block, index) for index, block in loader.layers("h", config.n_layer)
        ]
        self.wte, self.lm_head = loader.vocabulary(
            "wte", vocab_size=self.vocab_size, width=width, tied=config.tie_word_embeddings
        )
        self.wpe = loader.embedding("wpe", count=config.n_positions, width=width)
        self.ln_f = loader.layer_norm("ln_f", width, config.layer_norm_epsilon)
        self.cache_specs = family.cache_specs(self.h)

    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        residual = self.wte(batch.token_ids)
        update = self.wpe(batch.positions)
        for block, cache, block_batch in family.each_layer(self.h, caches, batch):
            update = block(residual, update, cache, block_batch)
        return self.ln_f(residual, add=update)
