"""Tiny random-weight sentence-transformers models."""

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import save_tokenizer
from tests.support.families import SHAPE, VOCAB

WIDTH = SHAPE["hidden_size"]
BERT = {**SHAPE, "max_position_embeddings": 66, "pad_token_id": 1}
T5 = {"vocab_size": VOCAB, "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
ENCODERS = {
    "bert": (transformers.BertModel, BERT),
    "roberta": (transformers.RobertaModel, BERT),
    "mpnet": (transformers.MPNetModel, BERT),
    "t5": (transformers.T5EncoderModel, T5),
    "qwen3": (transformers.Qwen3Model, SHAPE),
}


def save_sentence_model(folder, kind, *after_pooling, pooling="mean"):
    """Save one of ENCODERS. Only qwen3 gets a chat template, and so embeds texts as messages."""
    model_class, shape = ENCODERS[kind]
    torch.manual_seed(0)
    model_class(model_class.config_class(**shape, initializer_range=0.2)).save_pretrained(folder)
    save_tokenizer(folder)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        pad_token="<start>",
        chat_template=template if kind == "qwen3" else None,
    ).save_pretrained(folder)
    encoder = modules.Transformer(str(folder))
    model = SentenceTransformer(
        modules=[encoder, modules.Pooling(WIDTH, pooling), *after_pooling], device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    return folder
