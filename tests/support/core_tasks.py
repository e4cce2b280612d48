"""Tasks for a core's process. Until they run, neither torch nor Transformers is imported."""

from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.launch import ModelCoreFactory
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings


def load_with_transformers(folder, _link):
    ModelCoreFactory(Checkpoint.find(str(folder), ModelSettings()), EngineSettings())(None)

    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model(model.dummy_inputs["input_ids"]).logits.isfinite().all()
