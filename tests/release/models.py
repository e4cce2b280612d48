"""Random models that are small enough to commit."""

import json

import torch
import transformers

from tests.support import adapters, checkpoints


def save_models(folder, width, layers):
    """A Llama in `folder`/model, and a LoRA adapter of it in `folder`/adapter."""
    config = transformers.LlamaConfig(
        vocab_size=checkpoints.VOCAB,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        initializer_range=width**-0.5,  # so that each token depends on the weights and the seed
        bos_token_id=1,
        eos_token_id=checkpoints.EOS,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    checkpoints.save_tokenizer(folder / "model")
    adapter = adapters.save_adapter(folder / "model", folder / "adapter", r=2)
    # PEFT writes the base model's path in both files.
    (adapter / "README.md").unlink()
    checkpoints.edit_json(adapter / "adapter_config.json", base_model_name_or_path="tiny")
    return folder


def save_embedder(folder):
    config = transformers.BertConfig(
        vocab_size=checkpoints.VOCAB,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    checkpoints.save_tokenizer(folder)
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "pool", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    pooling = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True}
    (folder / "pool" / "config.json").write_text(json.dumps(pooling))
    return folder
