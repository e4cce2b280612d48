"""Tiny random-weight checkpoints of every family, and Transformers' answers for them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 301
EOS = 0
# No size is a multiple of a SIMD vector's width, so the kernels' code for remainders runs too.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
GPT2 = {"vocab_size": VOCAB, "n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 512}
# Each has a model type and the values for its config. test_models.py runs every one of them.
FAMILIES = {
    "llama2": ("llama", {**SHAPE, "num_key_value_heads": 6}),
    "llama2-linear": ("llama", {**SHAPE, "rope_parameters": LINEAR}),
    "llama3": ("llama", {**SHAPE, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "llama3.1": ("llama", {**SHAPE, "rope_parameters": LLAMA3}),
    "llama-biased": ("llama", {**SHAPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {**SHAPE, "sliding_window": 21}),
    "qwen2": ("qwen2", {**SHAPE, "tie_word_embeddings": True}),
    "qwen2-windowed": ("qwen2", {**SHAPE, **WINDOWED}),
    "qwen3": ("qwen3", {**SHAPE, "head_dim": 80}),
    "gpt2": ("gpt2", {**GPT2, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-four-heads": ("gpt2", {**GPT2, "n_head": 4, "n_inner": 101}),
    "one-kv-head": ("qwen2", {**SHAPE, "num_key_value_heads": 1, "intermediate_size": 101}),
    "served": ("llama", {**SHAPE, "max_position_embeddings": 8192}),
}
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'ghost' %}{{ raise_exception('no ghosts') }}{% endif %}"
    "<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{{ opening }}{% endif %}"
)
CORPUS = ["the mill race carries the water from the wheel to the river and then to the sea"] * 3


def save(folder, family, dtype=torch.float32, **options):
    """Save one of FAMILIES, with a tokenizer. The options go to `save_pretrained`."""
    model_type, values = FAMILIES[family]
    return save_model(folder, model_type, values, dtype, **options)


def save_model(folder, model_type, values, dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(
        model_type,
        **copy.deepcopy(values),
        initializer_range=0.2,  # with smaller weights, a missing feature would hardly show
        bos_token_id=1,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # a test would not miss a norm of ones or a bias of zeros
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 8,
        special_tokens=["<end>", "<start>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def cached(name):
    """Fetch a real model as Transformers does, which works with mirrors that list no files."""
    transformers.AutoTokenizer.from_pretrained(name)
    transformers.AutoModelForCausalLM.from_pretrained(name)
    return name


def find(model, **settings):
    return Checkpoint.find(str(model), ModelSettings(**settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logits(model, tokens):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0]


def edit_tensors(folder, change, name="model.safetensors"):
    """`change` edits the dictionary of tensors in place."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    change(tensors)
    save_file(tensors, folder / name, {"format": "pt"})
