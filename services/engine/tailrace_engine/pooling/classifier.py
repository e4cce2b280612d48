"""Classifies texts, or scores pairs of them as a cross-encoder. Transformers runs the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.messages import AddRequest, Pooling, Sampling
from tailrace_engine.pooling.encoder import load_encoder, padded, padded_inputs
from tailrace_engine.pooling.modules import named_activation
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.configs.sentences import CrossEncoderConfig
from tailrace_shared.errors import StartupError, first_line


class Classifier:
    embedding_size = 0

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> None:
        saved = CrossEncoderConfig.read(checkpoint)
        self.encoder = load_encoder(checkpoint, dtype).to(device)
        config = self.encoder.config
        self.labels: Sequence[str] = [
            str(config.id2label[each]) for each in range(config.num_labels)
        ]
        self._activation = activation_of(config, saved.activation)
        # A decoder finds its last token by the padding's id.
        self.can_pad = getattr(config, "pad_token_id", None) is not None

        tokenizer = checkpoint.load_tokenizer()
        self.stated_context = saved.max_length
        self.tokenizer_limit: int = tokenizer.model_max_length
        self._reads_token_types = "token_type_ids" in tokenizer.model_input_names
        self._score_first_pair(tokenizer)

    def __call__(self, requests: Sequence[AddRequest]) -> list[list[float]]:
        inputs = padded_inputs(self.encoder, requests)
        if self._reads_token_types:
            types = [each.pooling.token_type_ids or [0] * len(each.prompt) for each in requests]
            inputs["token_type_ids"] = padded(types, 0).to(self.encoder.device)
        logits = self.encoder(**inputs).logits.float().cpu()
        return [
            (raw if request.pooling.skips_activation else activated).tolist()
            for request, raw, activated in zip(
                requests, logits, self._activation(logits), strict=True
            )
        ]

    @torch.inference_mode()
    def _score_first_pair(self, tokenizer: Any) -> None:
        """A fault that would hit every request then ends start-up instead."""
        inputs = tokenizer("A first text.", "A second.")
        pooling = Pooling(inputs.get("token_type_ids", ()))
        try:
            self([AddRequest(0, inputs["input_ids"], Sampling(0), pooling=pooling)])
        except Exception as error:  # a model's own code may raise anything
            raise StartupError(
                f"{type(self.encoder).__name__} cannot classify a text: {first_line(error)}"
            ) from error


def activation_of(config: Any, named: str | None) -> Callable[[Tensor], Tensor]:
    """A reranker's is the one that sentence-transformers uses. Others give probabilities."""
    if config.num_labels == 1:
        return named_activation(named or "torch.nn.Sigmoid", "the model has the activation_fn")
    if config.problem_type == "regression":
        return torch.nn.Identity()
    if config.problem_type == "multi_label_classification":
        return torch.sigmoid
    return partial(torch.softmax, dim=-1)
