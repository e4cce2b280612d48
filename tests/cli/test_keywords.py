"""Settings are built from keywords in the forms that vLLM's scripts use."""

import pytest
import torch

from tailrace.runtime.keywords import take_settings
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("dtype", torch.bfloat16, "bfloat16"),
        ("max_model_len", "8K", 8192),
        ("max_num_seqs", None, EngineSettings().max_num_seqs),
        ("lora_modules", {"a": "one", "b": "two"}, ("a=one", "b=two")),
        ("lora_modules", ["a=one"], ("a=one",)),
        ("lora_modules", "a=one", ("a=one",)),
        ("speculative_config", {"method": "ngram"}, '{"method": "ngram"}'),
    ],
)
def test_python_values_become_what_the_flags_give(name, given, stored):
    assert getattr(take_settings(EngineSettings, {name: given}), name) == stored


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match=r"dtype must be one of .*, not 'other'"):
        take_settings(EngineSettings, {"dtype": "other"})


def test_nested_settings_take_their_keywords_and_unknown_ones_are_left():
    keywords = {"seed": 1, "max_n": 2, "limits": 3, "swap_space": 4}
    settings = take_settings(FrontendSettings, keywords)
    assert settings.seed == 1
    assert settings.limits.max_n == 2
    assert keywords == {"limits": 3, "swap_space": 4}
