"""Builds a tokenizer from a GGUF file's vocabulary, which gives llama.cpp's token ids."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from tailrace_shared.errors import StartupError, first_line

Metadata = dict[str, Any]

NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
SPACE_MARK = "▁"
TEMPLATE_KEY = "tokenizer.chat_template"
SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one EOS, and often not the token that ends a turn. llama.cpp also stops at these.
END_TOKENS = (
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
)

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_START = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = (
    rf"{CONTRACTIONS}|{WORD_START}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN3_5 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
TEKKEN = (
    rf"{WORD_START}{UPPER}*{LOWER}+|{WORD_START}{UPPER}+{LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)


class Splitting(NamedTuple):
    """How a byte-level tokenizer splits text into words, which GGUF stores only as a name."""

    patterns: tuple[str, ...]
    # Whether a word of the vocabulary is never merged from its bytes, and a BOS is the default.
    is_llama3_like: bool = False


SPLITTINGS = {
    "dbrx": Splitting((LLAMA3,)),
    "deepseek-r1-qwen": Splitting((QWEN2,)),
    "falcon3": Splitting((LLAMA3,), is_llama3_like=True),
    "gpt-2": Splitting((GPT2,)),
    "granite-docling": Splitting((GPT2,)),
    "llama-bpe": Splitting((LLAMA3,), is_llama3_like=True),
    "llama-v3": Splitting((LLAMA3,), is_llama3_like=True),
    "llama3": Splitting((LLAMA3,), is_llama3_like=True),
    "pixtral": Splitting((TEKKEN,), is_llama3_like=True),
    "qwen2": Splitting((QWEN2,)),
    "qwen35": Splitting((QWEN3_5,)),
    "refact": Splitting((r"\p{N}", GPT2)),
    "smaug-bpe": Splitting((LLAMA3,)),
    "smollm": Splitting((r"\p{N}", GPT2)),
    "starcoder": Splitting((r"\p{N}", GPT2)),
    "tekken": Splitting((TEKKEN,), is_llama3_like=True),
}


def field(metadata: Metadata, name: str, default: Any = None) -> Any:
    return metadata.get(f"tokenizer.ggml.{name}", default)


def unsupported(metadata: Metadata, name: str) -> StartupError:
    return StartupError(
        f"the GGUF file sets tokenizer.ggml.{name} to {field(metadata, name)!r}, which is not "
        "supported: name the original model's tokenizer with --tokenizer"
    )


def make_tokenizer(metadata: Metadata) -> str:
    """Return the text of tokenizer.json."""
    kind = field(metadata, "model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise unsupported(metadata, "model")
    if kind == "gpt2" and field(metadata, "pre") not in SPLITTINGS:
        raise unsupported(metadata, "pre")
    try:
        tokenizer = byte_level(metadata) if kind == "gpt2" else sentencepiece(metadata)
        add_whole_tokens(tokenizer, metadata)
        add_bos_and_eos(tokenizer, metadata)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise StartupError(
            f"the GGUF file's tokenizer is not valid ({first_line(error)}): name the original "
            "model's with --tokenizer"
        ) from error
    return str(tokenizer.to_str())


def vocabulary(metadata: Metadata) -> dict[str, int]:
    """A token that repeats an earlier one gets a name of its own, or its id would be lost."""
    ids: dict[str, int] = {}
    for index, token in enumerate(field(metadata, "tokens")):
        ids[f"[UNUSED{index}]" if token in ids else token] = index
    return ids


def stored_merges(metadata: Metadata) -> list[tuple[str, str]]:
    pairs = [merge.partition(" ") for merge in field(metadata, "merges", [])]
    return [(left, right) for left, _, right in pairs]


def byte_level(metadata: Metadata) -> Tokenizer:
    splitting = SPLITTINGS[field(metadata, "pre")]
    merges = stored_merges(metadata)
    model = models.BPE(vocabulary(metadata), merges, ignore_merges=splitting.is_llama3_like)
    tokenizer = Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(metadata: Metadata) -> Tokenizer:
    ids = vocabulary(metadata)
    merges = stored_merges(metadata) or merges_by_score(metadata, ids)
    unknown = special_tokens(metadata).get("unk_token")
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", SPACE_MARK)]
    decoding: list[Any] = [
        decoders.Replace(SPACE_MARK, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if field(metadata, "add_space_prefix", field(metadata, "model") == "llama"):
        encoding.insert(0, normalizers.Prepend(SPACE_MARK))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def merges_by_score(metadata: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    scores = field(metadata, "scores")
    types = field(metadata, "token_type")
    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        if types[ids[token]] == NORMAL:
            halves = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
            merges += [(left, right) for left, right in halves if left in ids and right in ids]
    return merges


def add_whole_tokens(tokenizer: Tokenizer, metadata: Metadata) -> None:
    """These are found in the text before it is split."""
    tokens = zip(vocabulary(metadata), field(metadata, "token_type", []), strict=False)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type != USER_DEFINED, normalized=False)
            for token, token_type in tokens
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )


def add_bos_and_eos(tokenizer: Tokenizer, metadata: Metadata) -> None:
    is_bos_usual = (
        field(metadata, "model") != "gpt2" or SPLITTINGS[field(metadata, "pre")].is_llama3_like
    )
    before = ["bos"] if field(metadata, "add_bos_token", is_bos_usual) else []
    after = ["eos"] if field(metadata, "add_eos_token", False) else []
    added = [(name, field(metadata, f"{name}_token_id")) for name in before + after]
    if added:
        template = [*before, "$A", *after]
        tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=added)


def special_tokens(metadata: Metadata) -> dict[str, str]:
    tokens = field(metadata, "tokens", [])
    ids = {name: field(metadata, f"{key}_token_id", -1) for name, key in SPECIAL_TOKENS.items()}
    return {
        f"{name}_token": tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)
    }


def make_tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend", **special_tokens(metadata)}
    templates = [
        {"name": key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default", "template": value}
        for key, value in metadata.items()
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    ]
    if templates:
        config["chat_template"] = templates if len(templates) > 1 else templates[0]["template"]
    return config


def end_token_ids(metadata: Metadata) -> list[int]:
    named = [field(metadata, f"{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = zip(field(metadata, "tokens", []), field(metadata, "token_type", []), strict=False)
    known = [
        index
        for index, (token, token_type) in enumerate(tokens)
        if token_type in (CONTROL, USER_DEFINED) and token in END_TOKENS
    ]
    return list(dict.fromkeys(index for index in named + known if index is not None))
