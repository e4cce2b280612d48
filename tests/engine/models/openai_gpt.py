"""The first GPT, as an example of a family that is written outside Tailrace.

Its block is unlike that of any family that Tailrace serves: each norm comes after its residual sum,
and there is no final norm.
"""

from dataclasses import replace

from tailrace_engine.layers.attention import AttentionShape, SelfAttention
from tailrace_engine.layers.mlp import MLP
from tailrace_engine.models import family


class PostNormBlock:
    def __init__(self, config, loader):
        width = config.n_embd
        shape = AttentionShape(
            hidden_size=width,
            num_heads=config.n_head,
            num_kv_heads=config.n_head,
            head_dim=width // config.n_head,
        )
        self.attn = SelfAttention(
            loader.qkv_parallel("attn.c_attn", shape=shape, bias=True),
            loader.paged_attention(shape),
            loader.attention_output("attn.c_proj", shape=shape, bias=True),
        )
        self.cache_spec = self.attn.cache_spec
        self.ln_1 = loader.layer_norm("ln_1", width, config.layer_norm_epsilon)
        self.mlp = MLP(
            loader.column_parallel(
                "mlp.c_fc", inputs=width, outputs=4 * width, activation="gelu", bias=True
            ),
            loader.row_parallel("mlp.c_proj", inputs=4 * width, outputs=width, bias=True),
        )
        self.ln_2 = loader.layer_norm("ln_2", width, config.layer_norm_epsilon)

    def __call__(self, x, cache, batch):
        x = self.ln_1(x, add=self.attn(x, cache, batch))
        return self.ln_2(x, add=self.mlp(x, batch))


class OpenAIGPTLMHeadModel(family.CausalLM):
    config_keys = ("afn", "layer_norm_epsilon", "n_embd", "n_head", "n_layer", "n_positions")
    allowed_values = {"afn": ("gelu",)}

    def __init__(self, config, loader, max_positions):
        super().__init__(config, loader, max_positions)
        loader = replace(loader, transposed=True)
        width = config.n_embd
        self.h = [PostNormBlock(config, block) for _, block in loader.layers("h", config.n_layer)]
        self.tokens_embed, self.lm_head = loader.vocabulary(
            "tokens_embed", vocab_size=self.vocab_size, width=width, tied=config.tie_word_embeddings
        )
        self.positions_embed = loader.embedding(
            "positions_embed", count=config.n_positions, width=width
        )
        self.cache_specs = family.cache_specs(self.h)

    def forward(self, batch, caches):
        x = self.ops.add(self.tokens_embed(batch.token_ids), self.positions_embed(batch.positions))
        for block, cache, block_batch in family.each_layer(self.h, caches, batch):
            x = block(x, cache, block_batch)
        return x
