"""The flags that change which config, weights and GPUs an engine gets."""

import json
import os
import shutil

import pytest
import torch

from tailrace_engine.core.devices import select_gpus
from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.models.loader import load_model
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support import hub
from tests.support.checkpoints import edit_json, find, oracle_logits, save
from tests.support.engines import all_logits, random_tokens
from tests.support.families import FAMILIES, VOCAB

TOKENS = random_tokens(40, VOCAB)
LINEAR = {"rope_type": "linear", "factor": 4.0}


def logits_of(folder, **settings):
    return all_logits(load_model(find(folder, **settings), load_ops("cpu", 1)), TOKENS)


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_overrides_give_what_the_edited_config_gives(tiny, tmp_path, spelling):
    source = shutil.copytree(tiny, tmp_path / "source")
    edit_json(source / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    edited = shutil.copytree(source, tmp_path / "edited")
    edit_json(edited / "config.json", rope_parameters=LINEAR | {"rope_theta": 50.0})
    want = oracle_logits(edited, TOKENS)
    overrides = json.dumps({spelling: LINEAR})
    torch.testing.assert_close(logits_of(source, hf_overrides=overrides), want, atol=2e-3, rtol=0)
    torch.testing.assert_close(
        logits_of(source, hf_config_path=str(edited)), want, atol=2e-3, rtol=0
    )
    assert not torch.allclose(logits_of(source), want, atol=0.1)
    assert find(source, hf_overrides=overrides).key() != find(source).key()


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_need_no_files_and_are_the_same_each_time(family, tmp_path):
    folder = save(tmp_path, family)
    (folder / "model.safetensors").unlink()
    logits = logits_of(folder, load_format="dummy")
    assert logits.isfinite().all()
    assert logits.std() > 0
    assert torch.equal(logits, logits_of(folder, load_format="dummy"))


def test_dummy_weights_are_never_taken_for_the_real_ones(tiny):
    real, dummy = (find(tiny, load_format=each) for each in ("auto", "dummy"))
    assert fingerprints(real, EngineSettings()) != fingerprints(dummy, EngineSettings())


def test_an_overridden_temperature_wins_over_do_sample(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=False, top_k=5)
    settings = EngineSettings(override_generation_config='{"temperature": 0.5}')
    defaults = draft_card(find(folder), settings).defaults
    assert (defaults.temperature, defaults.top_k) == (0.5, 5)


def test_all_downloads_go_to_the_download_dir(tiny, tmp_path):
    chosen = tmp_path / "chosen"
    with hub.serving(tiny, tmp_path / "usual") as go_offline:
        [weights] = find(hub.REPOSITORY, download_dir=str(chosen)).weight_files()
        go_offline()
        assert find(hub.REPOSITORY, download_dir=str(chosen)).weight_files() == [weights]
    assert weights.is_relative_to(chosen)
    assert not (tmp_path / "usual").exists()


@pytest.mark.parametrize(
    ("visible", "settings", "replica", "want"),
    [
        ("", {"data_parallel_size": 2, "tensor_parallel_size": 2}, 1, "2,3"),
        ("7,6,5,4", {"data_parallel_size": 4}, 2, "5"),
        ("7,6,5,4", {"device_ids": "3,0", "data_parallel_size": 2}, 0, "4"),
        ("", {"data_parallel_size": 3, "tensor_parallel_size": 2}, 0, None),
        ("", {"device_ids": "4"}, 0, None),
        ("", {"device_ids": "1,1", "data_parallel_size": 2}, 0, None),
    ],
)
def test_each_engine_gets_gpus_of_its_own(monkeypatch, visible, settings, replica, want):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if want is None:
        with pytest.raises(StartupError, match="GPU"):
            select_gpus(EngineSettings(**settings), replica)
    else:
        select_gpus(EngineSettings(**settings), replica)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == want
