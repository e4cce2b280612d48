import pytest
import torch

from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.adapters import adapted_logits, save_adapter
from tests.support.checkpoints import VOCAB, edit_json, find, save
from tests.support.engines import all_logits, random_tokens

TOKENS = random_tokens(40, VOCAB)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "target"), [("qwen2", "v_proj"), ("gpt2", "c_attn")])
def test_logits_match_peft_and_the_base_model_is_untouched(tmp_path, backend, family, target):
    folder, ops = save(tmp_path / "model", family), load_ops(backend, 1)
    options = {"r": 3, "use_rslora": True, "alpha_pattern": {target: 9}, "target_modules": [target]}
    adapters = [
        save_adapter(folder, tmp_path / "a"),
        save_adapter(folder, tmp_path / "b", 1, **options),
    ]
    model = load_model(find(folder), ops, adapters=list(map(str, adapters)))
    plain = all_logits(load_model(find(folder), ops), TOKENS)
    torch.testing.assert_close(
        all_logits(model, TOKENS), plain, atol=1e-4 * (backend != "cpu"), rtol=0
    )
    for number, adapter in enumerate(adapters, 1):
        want = adapted_logits(folder, adapter, TOKENS)
        assert (want - plain).abs().max() > 0.1
        torch.testing.assert_close(
            all_logits(model, TOKENS, adapter=number), want, atol=1e-3, rtol=0
        )


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters_that_cannot_be_served_are_refused(tmp_path, tiny):
    def refused(adapter, cause):
        with pytest.raises(StartupError, match=cause):
            load_model(find(tiny), load_ops("cpu", 1), adapters=[str(adapter)])

    refused(tmp_path / "nothing", "not a folder")
    refused(save_adapter(tiny, tmp_path / "a", target_modules=["lm_head"]), "lm_head")
    refused(save_adapter(save(tmp_path / "other", "qwen3"), tmp_path / "b"), "another shape")
    edit_json(tmp_path / "b" / "adapter_config.json", use_dora=True)
    refused(tmp_path / "b", "use_dora")
