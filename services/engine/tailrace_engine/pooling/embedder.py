"""Embeds texts as sentence-transformers does. Transformers runs the encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.pooling.encoder import load_encoder, padded_inputs
from tailrace_engine.pooling.modules import (
    Pooling,
    VectorModule,
    checked_modules,
    load_pooling,
    load_vector_module,
)
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.configs.sentences import SentenceConfig
from tailrace_shared.errors import StartupError, first_line


class Embedder:
    """With no modules.json, a text's vector is its last token's hidden state, normalized."""

    labels: Sequence[str] = ()
    can_pad = True

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> None:
        self._config = SentenceConfig()
        self._pooling = Pooling(["lasttoken"], include_prompt=True)
        self._vector_modules: list[VectorModule] = [functional.normalize]
        if checkpoint.has_modules:
            _, pooling, *after_pooling = checked_modules(checkpoint)
            self._config = SentenceConfig.read(checkpoint)
            self._pooling = load_pooling(checkpoint, pooling)
        self.encoder = load_encoder(checkpoint, dtype).to(device)
        if checkpoint.has_modules:
            self._vector_modules = [load_vector_module(checkpoint, each) for each in after_pooling]
        elif not any(getattr(module, "is_causal", False) for module in self.encoder.modules()):
            raise StartupError(
                f"--runner pooling needs a decoder, and {checkpoint.source} is none: save it with "
                "sentence-transformers, which says how to pool it"
            )
        self._normalizes = self._vector_modules[-1:] == [functional.normalize]
        if self._normalizes:
            self._vector_modules.pop()

        tokenizer = checkpoint.load_tokenizer()
        self._config.adapt(tokenizer.backend_tokenizer)
        self._pooling_start = 0 if self._pooling.include_prompt else self._prompt_length(tokenizer)
        self.stated_context = self._config.max_length
        self.tokenizer_limit: int = tokenizer.model_max_length
        self.embedding_size = len(self._embed_first_text(tokenizer))

    def __call__(self, requests: Sequence[AddRequest]) -> list[list[float]]:
        output = self.encoder(**padded_inputs(self.encoder, requests))
        pooled = [
            self._pooling(hidden[: len(request.prompt)].float(), self._pooling_start)
            for hidden, request in zip(output.last_hidden_state, requests, strict=True)
        ]
        vectors = torch.stack(pooled).cpu()
        for module in self._vector_modules:
            vectors = module(vectors)
        return list(map(self._finish, vectors, requests))

    def _finish(self, vector: Tensor, request: AddRequest) -> list[float]:
        """A request's `dimensions` cut comes before the normalizing, and the model's own after."""
        vector = vector[: request.pooling.dimensions or None]
        if self._normalizes and not request.pooling.skips_activation:
            vector = functional.normalize(vector, dim=0)
        return vector[: self._config.dimensions].tolist()

    def _prompt_length(self, tokenizer: Any) -> int:
        """Count the tokens up to the end of the default prompt, which goes before every text."""
        # sentence-transformers always pools a prompt that went through the chat template.
        if not self._config.prompt or self._config.message_format:
            return 0
        ids = tokenizer(self._config.prompt)["input_ids"]
        ends_with_special_token = ids[-1] in tokenizer.all_special_ids
        return len(ids) - 1 if ends_with_special_token else len(ids)

    @torch.inference_mode()
    def _embed_first_text(self, tokenizer: Any) -> list[float]:
        """A fault that would hit every request then ends start-up instead."""
        inputs = tokenizer("A first text.")
        if any(inputs.get("token_type_ids", ())):
            raise StartupError(
                "the tokenizer gives a single text token_type_ids other than 0, which is not "
                "supported"
            )
        try:
            return self([AddRequest(0, inputs["input_ids"], Sampling(0))])[0]
        except Exception as error:  # a model's own code may raise anything
            raise StartupError(
                f"{type(self.encoder).__name__} and its modules cannot embed a text: "
                f"{first_line(error)}"
            ) from error
