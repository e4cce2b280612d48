"""The gateway's tokenizer and the embedder together give sentence-transformers' vectors."""

import itertools
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Pooling, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import edit_json, edit_tensors, find
from tests.support.encoders import WIDTH, save_sentence_model

TEXTS = ["The Mill", "the water turns THE WHEEL", "a"]
MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
PROMPT = {"prompts": {"query": "Find The Sea: "}, "default_prompt_name": "query"}
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
STRUCTURED = {"text": FORWARD, "message": FORWARD | {"format": "structured"}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save_once(kind):
        return save_sentence_model(tmp_path_factory.mktemp(kind), kind, Normalize())

    return save_once


@pytest.fixture(scope="module")
def unchanged_vectors(saved):
    return cache(lambda kind: oracle(saved(kind)))


@pytest.fixture
def copy(saved, tmp_path):
    return lambda kind: shutil.copytree(saved(kind), tmp_path / kind)


def load(folder, **settings):
    return build_core(find(folder), EngineSettings(**settings))[0]


def embed(embedder, prompts, **pooling):
    requests = [
        AddRequest(index, prompt, Sampling(0), pooling=Pooling(**pooling))
        for index, prompt in enumerate(prompts)
    ]
    return np.array([output.embedding for output in sorted(embedder.step(requests).outputs)])


def oracle(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), device="cpu").encode(texts)


async def assert_matches(folder):
    prompts = await Tokenizer(find(folder)).encode(TEXTS, add_special_tokens=True)
    got = embed(load(folder), prompts)
    np.testing.assert_allclose(got, oracle(folder), atol=1e-4)
    return got


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bert", {MODEL: PROMPT}),
        ("bert", {MODEL: PROMPT, POOLING: {"include_prompt": False}}),
        (
            "bert",
            {
                MODEL: PROMPT,
                POOLING: {"include_prompt": False, "pooling_mode": ["weightedmean", "cls"]},
                TRANSFORMER: {"do_lower_case": True},
            },
        ),
        ("bert", {MODEL: {"truncate_dim": 8}}),
        ("bert", {TRANSFORMER: {"do_lower_case": True}}),
        ("qwen3", {MODEL: PROMPT, POOLING: {"include_prompt": False}}),
        ("qwen3", {TRANSFORMER: {"modality_config": {"text": FORWARD}}}),
        (
            "qwen3",
            {TRANSFORMER: {"modality_config": STRUCTURED}},
        ),
        (
            "qwen3",
            {
                TRANSFORMER: {
                    "processing_kwargs": {"chat_template": {"add_generation_prompt": True}}
                }
            },
        ),
    ],
)
async def test_a_setting_that_changes_the_vectors_is_followed(
    copy, unchanged_vectors, kind, changes
):
    folder = copy(kind)
    before = unchanged_vectors(kind)
    for name, change in changes.items():
        edit_json(folder / name, **change)
    after = await assert_matches(folder)
    assert after.shape != before.shape or np.abs(after - before).max() > 0.005


async def test_a_cut_message_keeps_the_end_of_the_template(copy):
    folder = copy("qwen3")
    edit_json(folder / TRANSFORMER, max_seq_length=16)
    tokenizer = Tokenizer(find(folder))
    [ids] = await tokenizer.encode(["water " * 40], add_special_tokens=True)
    closing = tokenizer.closing_tokens(ids)
    assert tokenizer.decode(closing) == "<end>\n"
    got = embed(load(folder), [ids[: 16 - len(closing)] + closing])
    np.testing.assert_allclose(got, oracle(folder, ["water " * 40]), atol=1e-4)


async def test_dimensions_are_cut_before_the_vector_is_normalized(saved):
    folder = saved("bert")
    prompts = await Tokenizer(find(folder)).encode(TEXTS, add_special_tokens=True)
    model = SentenceTransformer(str(folder), device="cpu")
    want = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(load(folder), prompts, dimensions=8), want, atol=1e-4)
    del model[-1]
    raw = embed(load(folder), prompts, skips_activation=True)
    np.testing.assert_allclose(raw, model.encode(TEXTS), atol=1e-4)


def test_a_language_model_embeds_its_last_token_with_runner_pooling(tiny, copy):
    checkpoint = find(tiny, runner="pooling")
    assert checkpoint.key() != find(tiny).key()
    prompts = [[5, 6, 7, 8], [9]]
    got = embed(build_core(checkpoint, EngineSettings())[0], prompts)
    model = transformers.AutoModel.from_pretrained(tiny)
    for vector, prompt in zip(got, prompts, strict=True):
        hidden = model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
        np.testing.assert_allclose(vector, hidden / hidden.norm(), atol=1e-4)

    encoder = copy("bert")
    (encoder / "modules.json").unlink()
    with pytest.raises(StartupError, match="needs a decoder"):
        build_core(find(encoder, runner="pooling"), EngineSettings())


async def test_a_t5_with_dense_modules(tmp_path):
    modules = [Dense(WIDTH, 20, bias=False, activation_function=None), Dense(20, 9), Normalize()]
    await assert_matches(save_sentence_model(tmp_path, "t5", *modules))
    assert load(tmp_path).info.max_model_len == 512
    assert load(tmp_path, max_model_len=2000).info.max_model_len == 2000
    dense_files = find(tmp_path).weight_files()[1:]
    assert [path.parent.name for path in dense_files] == ["2_Dense", "3_Dense"]


def test_tenants_alternate_and_jobs_come_last(saved):
    embedder = load(saved("bert"), max_num_batched_tokens=3 * 40)
    owners = [("a", True), ("a", False), ("a", False), ("a", False), ("b", False), ("b", True)]
    requests = [
        AddRequest(i, [5] * 40, Sampling(0), tenant=tenant, is_job=is_job)
        for i, (tenant, is_job) in enumerate(owners)
    ]
    assert embedder.step(requests).started == [1, 4, 2]
    assert embedder.step([]).started == [3, 0, 5]
    assert not embedder.busy


@pytest.mark.parametrize(("kind", "context"), [("bert", 66), ("roberta", 64), ("mpnet", 64)])
async def test_the_context_is_what_the_positions_hold(copy, kind, context):
    folder = copy(kind)
    await assert_matches(folder)
    edit_json(folder / TRANSFORMER, max_seq_length=100)
    embedder = load(folder)
    assert embedder.info.max_model_len == context
    assert np.isfinite(embed(embedder, [[5] * context])).all()
    with pytest.raises((IndexError, RuntimeError)):
        embed(embedder, [[5] * (context + 1)])
    with pytest.raises(StartupError, match=f"at most {context}"):
        load(folder, max_model_len=context + 1)


async def test_the_older_forms_of_the_files(copy):
    folder = copy("bert")
    (folder / TRANSFORMER).unlink()
    older = {"max_seq_length": 40, "do_lower_case": True}
    (folder / "sentence_roberta_config.json").write_text(json.dumps(older))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / POOLING).write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    shutil.rmtree(folder / "2_Normalize")
    await assert_matches(folder)
    assert load(folder).info.max_model_len == 40


async def test_a_pooler_may_be_missing_and_other_heads_present(copy):
    def change(tensors):
        del tensors["pooler.dense.weight"]
        tensors["cls.predictions.bias"] = torch.ones(3)
        tensors["embeddings.position_ids"] = torch.arange(66)[None]

    folder = copy("bert")
    edit_tensors(folder, change)
    await assert_matches(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"num_hidden_layers": 3}, "lacks encoder.layer.2"),
        ("config.json", {"num_hidden_layers": 1}, "has encoder.layer.1.* does not read"),
        ("config.json", {"auto_map": {"AutoModel": "mill.Model"}}, "--trust-remote-code"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "passage"}, "default_prompt_name 'passage'"),
        (MODEL, {"truncate_dim": "8"}, "truncate_dim .* positive integer"),
        (MODEL, {"a_later_setting": 2}, "a_later_setting"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (TRANSFORMER, {"config_args": {"is_decoder": True}}, "config_args .* is_decoder"),
        (
            TRANSFORMER,
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_special",
        ),
        (TRANSFORMER, {"modality_config": {"text": {"method": "encode"}}}, "modality_config.text"),
        (TRANSFORMER, {"modality_config": {"message": FORWARD}}, "no chat template"),
        (POOLING, {"pooling_mode": "median"}, "pooling median"),
        (POOLING, {"pooling_mode_median_tokens": True}, "pooling_mode_median_tokens"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(copy, name, change, message):
    folder = copy("bert")
    edit_json(folder / name, **change)

    def start_engine_and_gateway():
        load(folder)
        Tokenizer(find(folder))

    with pytest.raises(StartupError, match=message):
        start_engine_and_gateway()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "custom.Transformer"}, "custom.Transformer"),
        ({"path": "0_Transformer"}, "in 0_Transformer"),
    ],
)
def test_a_module_that_is_not_the_librarys_own_is_refused(copy, change, message):
    path = copy("bert") / "modules.json"
    first, *others = json.loads(path.read_text())
    path.write_text(json.dumps([first | change, *others]))
    with pytest.raises(StartupError, match=message):
        load(path.parent)


OWN_LOADER = """
import transformers

class Model(transformers.BertModel):
    @classmethod
    def from_pretrained(cls, *arguments, output_loading_info=False, **options):
        return super().from_pretrained(*arguments, **options)
"""


def test_trusted_code_may_load_its_own_tensors(copy, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    folder = copy("bert")
    want = embed(load(folder), [[5, 6]])
    (folder / "mill.py").write_text(OWN_LOADER)
    edit_json(folder / "config.json", auto_map={"AutoModel": "mill.Model"})
    embedder, _ = build_core(find(folder, trust_remote_code=True), EngineSettings())
    np.testing.assert_allclose(embed(embedder, [[5, 6]]), want)
    assert "cannot check them" in caplog.text


def test_a_step_reports_its_time_so_that_it_is_not_counted_as_queueing(tmp_path, monkeypatch):
    embedder = load(save_sentence_model(tmp_path, "bert"))
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    assert embedder.step([AddRequest(0, [5, 6], Sampling(0))]).seconds >= 1
