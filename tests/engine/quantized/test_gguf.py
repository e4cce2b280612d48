"""GGUF files from llama.cpp's converter, against Transformers on the models that they came from."""

import contextlib
import json
import random
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

from tailrace import LLM, SamplingParams
from tailrace_engine.loading.quantized.ggml import DECODERS, decode_blocks
from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tailrace_shared.gguf.header import TENSOR_TYPES, UNSUPPORTED_TYPES
from tailrace_shared.gguf.tokenizer import make_tokenizer
from tests.engine.quantized import gguf_files
from tests.engine.quantized.gguf_files import Type, rewrite
from tests.engine.quantized.record import MODELS, RECORDED, make_model
from tests.support import hub
from tests.support.checkpoints import find, save_tokenizer
from tests.support.engines import all_logits, random_tokens

TOKENS = random_tokens(80, 290)
LLAMA = RECORDED / "llama3.gguf"
TEXTS = ["", " the  mill\n\n race 12345", "Ünï 水車 🌊\t'll THE'S", "a<|im_end|> b<|im_start|>\n"]


def load(model, backend="cpu", **options):
    return load_model(find(model), load_ops(backend, 2), **options)


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_gives_transformers_logits(name, caplog):
    want = make_model(name)(torch.tensor([TOKENS]), use_cache=False).logits[0]
    caplog.clear()
    got = all_logits(load(RECORDED / f"{name}.gguf"), TOKENS)
    # The converter drops Gemma's rows that have no token.
    torch.testing.assert_close(got, want[:, : got.shape[1]], atol=1e-3, rtol=0)
    assert "ignores" not in caplog.text


@pytest.mark.parametrize("name", ["llama3", "qwen3.5-moe", "gemma4-shared-kv", "granite-moe"])
def test_quantized_tensors_score_as_their_dequantized_values(tmp_path, name):
    quantized = rewrite(name, tmp_path / "a.gguf", change=gguf_files.quantize_matrices)
    restored = rewrite(name, tmp_path / "b.gguf", change=gguf_files.quantize_and_restore)
    want = all_logits(load(restored), TOKENS)
    exact = all_logits(load(quantized, "reference", dtype=torch.float32), TOKENS)
    torch.testing.assert_close(exact, want, atol=1e-3, rtol=0)
    native = load(quantized)
    got = all_logits(native, TOKENS)
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).median() < 0.08
    assert torch.equal(all_logits(native, TOKENS, chunk=1), got)


@pytest.mark.parametrize("name", DECODERS)
def test_random_blocks_decode_as_in_llama_cpps_package(name):
    _, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    # As a power of two, 255 would be NaN.
    blocks = np.random.default_rng(0).integers(255, size=(200, 3, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales may be infinite
        want = gguf.dequantize(blocks.reshape(200, -1), Type[name])
    got = decode_blocks(name, torch.from_numpy(blocks)).restore().numpy()
    is_finite = np.isfinite(want) & (np.abs(want) < 1e37)
    assert is_finite.mean() > 0.9
    np.testing.assert_array_equal(got[is_finite], want[is_finite])


def test_the_tables_of_types_are_llama_cpps():
    for number, tensor_type in TENSOR_TYPES.items():
        assert tensor_type == (Type(number).name, *gguf.GGML_QUANT_SIZES[Type(number)])
    assert {number: Type(number).name for number in UNSUPPORTED_TYPES} == UNSUPPORTED_TYPES
    assert {each.name for each in TENSOR_TYPES.values()} == {*DECODERS, "F32", "F16", "BF16"}


def test_a_file_is_served_with_its_own_tokenizer_template_and_defaults(tmp_path):
    keys = {"general.sampling.temp": 0.0, "general.sampling.top_k": 7}
    with LLM(str(rewrite("qwen2", tmp_path / "mill.gguf", keys=keys)), dtype="float32") as llm:
        [output] = llm.chat(
            [{"role": "user", "content": "the river"}], SamplingParams(max_tokens=8, temperature=0)
        )
    save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.encode("<start>user\nthe river<end>\n<start>assistant\n")
    assert output.prompt_token_ids == prompt
    want = make_model("qwen2").generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert list(output.outputs[0].token_ids) == want[0, len(prompt) :].tolist()
    # Its EOS is the first token, and the converter added <|endoftext|> as the last.
    defaults = find(tmp_path / "mill.gguf").optional_config("generation_config.json")
    assert defaults == {"temperature": 0, "top_k": 7, "eos_token_id": [0, tokenizer.vocab_size]}


def test_a_real_byte_level_vocabulary_gives_its_own_tokenizers_ids(smol):
    original = tokenizers.Tokenizer.from_file(str(find(smol).folder / "tokenizer.json"))
    model = json.loads(original.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    special = original.get_added_tokens_decoder()
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if index in special else 1 for index in range(len(tokens))],
        "merges": [" ".join(pair) for pair in model["merges"]],
    }
    ours = from_fields(fields)
    for text in TEXTS:
        assert ours.encode(text).ids == original.encode(text).ids
        assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text


def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(tmp_path):
    pick = random.Random(0)
    words = ["the", "mill", "race", "carries", "water", "wheel", "river", "12", "weir"]
    corpus = [" ".join(pick.choices(words, k=9)) for _ in range(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_prefix=str(tmp_path / "spm"),
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    ids = range(original.vocab_size())
    fields = {
        "model": "llama",
        "tokens": [original.id_to_piece(each) for each in ids],
        "scores": [original.get_score(each) for each in ids],
        "token_type": [2, 3, 3] + [6 if original.is_byte(each) else 1 for each in ids[3:]],
        "bos_token_id": 1,
        "unknown_token_id": 0,
    }
    ours = from_fields(fields)
    for text in [*TEXTS, *corpus[:5], "watermill riverwheel"]:
        assert ours.encode(text).ids == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text).ids) == text


def from_fields(fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return tokenizers.Tokenizer.from_str(make_tokenizer(metadata))


@pytest.fixture
def repository(tmp_path):
    """It is laid out as those of the hub are."""
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    for name in "mill-Q4_K_M", "mill-UD-Q4_K_M", "mill-BF16", "mill.f16", "mmproj-F32":
        shutil.copy(LLAMA, folder / f"{name}.gguf")
    rewrite("llama3", folder / "Q8_0" / "mill-Q8_0.gguf", split_max_tensors=5)
    return folder


def test_a_tag_picks_one_model_of_a_repository_and_works_offline(repository, tmp_path):
    def names(tag):
        return [path.name for path in find(f"{hub.REPOSITORY}:{tag}").weight_files()]

    with hub.serving(repository, tmp_path / "cache") as go_offline:
        assert names("q4_k_m") == ["mill-Q4_K_M.gguf"]
        assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 1
        assert names("UD-Q4_K_M") == names("mill-UD-Q4_K_M.gguf") == ["mill-UD-Q4_K_M.gguf"]
        assert names("F16") == ["mill.f16.gguf"]
        assert names("Q8_0") == [f"mill-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
        for model in hub.REPOSITORY, f"{hub.REPOSITORY}:Q4_K", f"{hub.REPOSITORY}:F32":
            with pytest.raises(
                StartupError, match=r"model:TAG, with one of BF16, Q4_K_M, Q8_0, f16$"
            ):
                find(model)
        go_offline()
        assert names("Q4_K_M") == ["mill-Q4_K_M.gguf"]


def test_a_split_model_loads_from_any_part_or_its_folder(repository):
    want = all_logits(load(LLAMA), TOKENS)
    first, second, last = sorted((repository / "Q8_0").iterdir())
    for model in second, repository / "Q8_0", f"{repository}:Q8_0":
        assert torch.equal(all_logits(load(model), TOKENS), want)
    last.unlink()
    with pytest.raises(StartupError, match=f"{last.name} is missing"):
        find(first)
    with pytest.raises(StartupError, match="is part of a split model"):
        find(first.rename(first.with_name("renamed.gguf")))


def test_a_file_that_is_cut_anywhere_or_damaged_gives_a_startup_error(tmp_path):
    content = LLAMA.read_bytes()
    path = tmp_path / "cut.gguf"
    pick = random.Random(0)
    for size in [0, 3, 4, 23, *pick.sample(range(len(content) - 32), 40)]:
        path.write_bytes(content[:size])
        with pytest.raises(StartupError, match="download it again"):
            find(path)
    path.write_bytes(content[:-200])
    with pytest.raises(StartupError, match=r"is cut short, in \S+weight"):
        find(path)
    for _ in range(150):
        damaged = bytearray(content)
        damaged[pick.randrange(1500)] = pick.randrange(256)
        path.write_bytes(damaged)
        with contextlib.suppress(StartupError):
            find(path)


def set_tensor(name, shape, tensor_type=Type.F32):
    data = np.ones(shape, np.float32 if tensor_type == Type.F32 else np.uint8)
    return lambda tensors: tensors.update({name: (data, tensor_type)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"general.architecture": "rwkv7"}}, "architecture rwkv7 are not supported"),
        ({"keys": {"general.type": "adapter"}}, "not a language model"),
        ({"keys": {"llama.attention.temperature_scale": 0.1}}, "sets llama.attention.temperature"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "scaling.type to 'longrope'"),
        ({"keys": {"llama.block_count": None}}, "no key llama.block_count"),
        ({"keys": {"llama.block_count": "one"}}, "metadata of .* is not valid"),
        ({"keys": {"tokenizer.ggml.pre": "novel"}}, "pre to 'novel'.* --tokenizer"),
        (
            {"change": set_tensor("blk.0.ffn_up.weight", (32, 66), Type.IQ2_XXS)},
            "up.weight .* IQ2_XXS",
        ),
        ({"change": set_tensor("blk.0.ffn_up.weight", (31, 32))}, r"up_proj.weight has the shape"),
        (
            {"change": set_tensor("blk.0.attn_q.weight", (31, 32))},
            r"attn_q.weight in .* does not fit",
        ),
        ({"change": set_tensor("blk.0.novelty.weight", (32,))}, "has blk.0.novelty.weight, which"),
        ({"change": lambda tensors: tensors.pop("output_norm.weight")}, "no tensor norm.weight"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(StartupError, match=message):
        load(rewrite("llama3", tmp_path / "odd.gguf", **options))


def test_another_tokenizer_may_stand_in_for_an_unknown_one(tmp_path, tiny):
    path = rewrite("llama3", tmp_path / "odd.gguf", keys={"tokenizer.ggml.pre": "novel"})
    assert find(path, tokenizer=str(tiny)).load_tokenizer().eos_token == "<end>"


def test_the_described_files_heal_and_need_no_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(tmp_path / "cache"))
    first = find(LLAMA)
    key = first.key()
    (first.tokenizer_folder / "tokenizer.json").write_text("{")
    assert find(LLAMA).key() == key
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(first.folder / "config.json"))  # not a folder
    assert find(LLAMA).key() == key
