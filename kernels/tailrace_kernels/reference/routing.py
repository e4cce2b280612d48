"""Chooses each token's experts."""

import torch
from torch import Tensor

from tailrace_kernels.params import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the ids and the weights of the experts, each as [tokens, top_k], best first."""
    if routing.scoring == "softmax":
        scores = logits.softmax(-1)
        merits = logits
    else:
        scores = logits.sigmoid()
        merits = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.num_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        best_groups = best(groups.topk(2).values.sum(-1), routing.top_groups)
        is_allowed = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best_groups, 1)
        merits = groups.where(is_allowed[..., None], -torch.inf).flatten(1)

    ids = best(merits, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalizes:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if routing.scales is not None:
        weights *= routing.scales[ids]
    return ids, weights


def best(merits: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort gives a tie to the lower index."""
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]
