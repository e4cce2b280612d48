"""Draft models and multi-token heads for tiny checkpoints, made of Transformers' own layers."""

import copy
import shutil

import torch
import transformers
from torch import nn

from tests.support.checkpoints import EAGER, edit_tensors


def save_noisy_copy(model, folder, noise=0.03):
    """It agrees with the model on about half of the tokens."""
    shutil.copytree(model, folder)

    def add_noise(tensors):
        torch.manual_seed(1)
        for tensor in tensors.values():
            if tensor.ndim > 1:
                tensor += noise * tensor.std() * torch.randn_like(tensor)

    edit_tensors(folder, add_noise)
    return folder


class OracleHead(nn.Module):
    """Transformers does not load Qwen3.5's head, so this joins its layers as the head does."""

    def __init__(self, model):
        super().__init__()
        config = model.config
        last_attention = max(i for i, kind in enumerate(config.layer_types) if "full" in kind)
        self.layers = nn.ModuleList([copy.deepcopy(model.model.layers[last_attention])])
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(model.model.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(model.model.norm)
        self.norm = copy.deepcopy(model.model.norm)
        torch.manual_seed(2)
        for tensor in self.requires_grad_(False).parameters():
            tensor.normal_(std=0.3 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)

    def forward(self, model, hidden, next_tokens):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))[None]
        positions = torch.arange(len(hidden))[None]
        if hasattr(model.model.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        mask = torch.full((len(hidden), len(hidden)), -torch.inf).triu(1)[None, None]
        rope = model.model.rotary_emb(x, positions)
        return self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))[0]


def add_mtp_head(folder):
    """Return a function that gives the logits for the token after some tokens and a draft."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)
    head = OracleHead(model.requires_grad_(False))
    edit_tensors(folder, lambda tensors: tensors.update(head.state_dict(prefix="mtp.")))

    def logits_after(tokens, draft):
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for count in range(len(draft) + 1):
            output = head(model, hidden, torch.tensor([*tokens[1:], *draft[:count]]))
            hidden = torch.cat([hidden, output[-1:]])
        return model.lm_head(hidden[-1])

    return logits_after
