"""Adapters that are loaded and unloaded between a core's steps."""

import pytest
import torch

from tailrace_engine.messages import AddRequest, Sampling, SetAdapter
from tailrace_engine.models.loader import load_model
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_kernels.backends import load_ops
from tests.support.adapters import adapted_logits, save_adapter, save_dense_adapter
from tests.support.checkpoints import edit_tensors, find, save
from tests.support.engines import all_logits, make_core, random_tokens
from tests.support.families import VOCAB

TOKENS = random_tokens(20, VOCAB)


def test_a_late_adapter_gives_what_peft_does_and_leaves_the_others_alone(tiny, tmp_path):
    first = save_adapter(tiny, tmp_path / "first")
    late = save_adapter(tiny, tmp_path / "late", seed=1, r=9)
    model = load_model(find(tiny), load_ops("cpu", 1), adapters=[str(first)])
    before = [all_logits(model, TOKENS, adapter=number) for number in (0, 1)]
    model.set_adapter(5, str(late))
    got = all_logits(model, TOKENS, adapter=5)
    torch.testing.assert_close(got, adapted_logits(tiny, late, TOKENS), atol=2e-3, rtol=0)
    assert all(torch.equal(all_logits(model, TOKENS, adapter=n), before[n]) for n in (0, 1))
    model.set_adapter(1, None)
    assert torch.equal(all_logits(model, TOKENS, adapter=5), got)
    assert torch.equal(all_logits(model, TOKENS, adapter=1), before[0])


@pytest.mark.parametrize(
    ("backend", "family"), [("cpu", "served"), ("cpu", "qwen3.5"), ("triton", "served")]
)
def test_a_running_request_does_not_notice_a_change(backend, family, tmp_path):
    folder = save(tmp_path / "model", family)
    good = save_dense_adapter(folder, tmp_path / "good")
    bad = save_dense_adapter(folder, tmp_path / "bad")

    def cut_the_last(tensors):
        name = max(name for name in tensors if "lora_B" in name)
        tensors[name] = tensors[name][1:].clone()

    edit_tensors(bad, cut_the_last, "adapter_model.safetensors")

    def run(changes):
        model = load_model(find(folder), load_ops(backend, 1))
        core = make_core(model, SchedulerConfig(16, 16, 2, 2), torch.float32, overlap=1, max_len=32)
        steps = [core.step([AddRequest(1, TOKENS[:2], Sampling(4, logprobs=0))])]
        steps += [core.step([change]) for change in changes]
        while core.busy:
            steps.append(core.step())
        scores = [each for step in steps for output in step.outputs for each in output.logprobs]
        return scores, [each.error for step in steps for each in step.adapter_results]

    want, _ = run([])
    got, (bad_error, good_error) = run([SetAdapter(1, str(bad)), SetAdapter(2, str(good))])
    assert got == want
    assert "another shape" in bad_error
    assert good_error == ""
