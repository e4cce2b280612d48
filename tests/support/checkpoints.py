"""Tiny random-weight checkpoints of every family, and Transformers' answers for them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings
from tests.support.families import FAMILIES, VOCAB

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 0
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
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
    perturb(model)
    model.to(dtype).save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def perturb(model):
    """A test would not miss a norm of ones or a bias of zeros."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("_bias"):
            tensor += 0.3 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 4  # or a state would forget each token at once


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
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **EAGER)
    with torch.no_grad():
        return oracle(torch.tensor([tokens]), use_cache=False).logits[0]


def edit_tensors(folder, change, name="model.safetensors"):
    """`change` edits the dictionary of tensors in place."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    change(tensors)
    save_file(tensors, folder / name, {"format": "pt"})
