"""Classifiers and cross-encoders give Transformers' logits, for a text and for a pair."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Pooling, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.frontend.input.prompts import PromptTokenizer
from tailrace_gateway.frontend.request import FrontendRequest, Pair, WriterSpec
from tailrace_gateway.settings import FrontendSettings, LimitSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.v1.events_pb2 import ModelCard
from tests.support.checkpoints import edit_json, edit_tensors, find, save_tokenizer
from tests.support.encoders import BERT
from tests.support.families import SHAPE, VOCAB

PAIRS = [
    Pair("mill", "the water turns the wheel"),
    Pair("the race to the sea", ""),
    Pair("a b c d e f g", "h i j k l m n"),
]


def save_classifier(folder, kind="bert", **values):
    shape = SHAPE if kind == "qwen3" else BERT
    config = transformers.AutoConfig.for_model(kind, **shape, **values, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        "$A <end>", "$A <end> $B:1 <end>:1", special_tokens=[("<end>", 0)]
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind == "bert" else [])]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    return folder


async def tokenize(folder, **options):
    request = FrontendRequest(pairs=PAIRS, options=Options(**options), writer=WriterSpec(""))
    card = ModelCard(embeds=True, max_model_len=64, vocab_size=VOCAB)
    tokenizer = load_model(find(folder), FrontendSettings()).tokenizer
    return await PromptTokenizer(request, tokenizer, card, LimitSettings()).tokenize_pairs(PAIRS)


@pytest.mark.parametrize(
    ("kind", "values", "activation"),
    [
        ("bert", {"num_labels": 1}, torch.sigmoid),
        (
            "bert",
            {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
            torch.tanh,
        ),
        ("bert", {"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("xlm-roberta", {"num_labels": 3, "type_vocab_size": 1}, lambda x: x.softmax(-1)),
        ("qwen3", {"num_labels": 1}, torch.sigmoid),
        ("qwen3", {"num_labels": 1, "pad_token_id": 1}, torch.sigmoid),
    ],
)
async def test_pairs_get_transformers_scores(tmp_path, kind, values, activation):
    folder = save_classifier(tmp_path, kind, **values)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = find(folder).load_tokenizer()
    inputs = [tokenizer([query], [document], return_tensors="pt") for query, document in PAIRS]
    logits = torch.cat([model(**each).logits for each in inputs]).detach()

    loop, info = build_core(find(folder), EngineSettings())
    assert len(info.labels) == values["num_labels"]
    for skips, want in (True, logits), (False, activation(logits)):
        requests = [
            AddRequest(index, ids, Sampling(0), pooling=Pooling(types, skips_activation=skips))
            for index, (ids, _, types, _) in enumerate(await tokenize(folder))
        ]
        got = [output.embedding for output in sorted(loop.step(requests).outputs)]
        np.testing.assert_allclose(got, want, atol=1e-4)


async def test_a_pair_is_cut_as_transformers_cuts_it(tmp_path):
    folder = save_classifier(tmp_path)
    tokenizer = find(folder).load_tokenizer()
    for length in range(4, 30):
        want = tokenizer(*map(list, zip(*PAIRS, strict=True)), truncation=True, max_length=length)
        got = await tokenize(folder, truncate_prompt_tokens=length)
        assert [prompt.token_ids for prompt in got] == want["input_ids"]
        assert [prompt.token_type_ids for prompt in got] == want["token_type_ids"]


def test_a_checkpoint_that_would_give_wrong_scores_is_refused(tmp_path):
    folder = save_classifier(tmp_path, num_labels=1)
    edit_json(folder / "config.json", sbert_ce_default_activation_function="my.Own")
    with pytest.raises(StartupError, match=r"activation_fn my\.Own"):
        build_core(find(folder), EngineSettings())
    edit_tensors(folder, lambda tensors: tensors.pop("classifier.weight"))
    with pytest.raises(StartupError, match=r"lacks.*classifier\.weight"):
        build_core(find(folder), EngineSettings())
