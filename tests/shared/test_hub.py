"""Finding a model by its name on the hub, both online and from the cache."""

import pytest
import transformers
from huggingface_hub import snapshot_download

from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.errors import StartupError
from tests.support import hub
from tests.support.checkpoints import edit_json, find, save
from tests.support.hub import REPOSITORY

MESSAGES = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "grind"}}]


@pytest.fixture
def folder(tmp_path):
    folder = save(tmp_path / "repository", "llama3", max_shard_size="200KB")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    (folder / "trainer_state.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools[0].function.name }}: {{ messages[0].content }}"
    )
    return folder


@pytest.fixture
def go_offline(folder, tmp_path):
    with hub.serving(folder, tmp_path / "cache") as go_offline:
        yield go_offline


def fill_the_cache_with_transformers():
    transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)


def test_the_template_for_tools_is_downloaded(go_offline):
    tokenizer = Tokenizer(find(REPOSITORY))
    assert tokenizer.render(Chat(messages=MESSAGES, tools=TOOLS)) == "grind: hello"
    assert tokenizer.render(Chat(messages=MESSAGES)).startswith("<start>user")
    assert "tools[0]" in tokenizer.template
    assert "<start>" in tokenizer.template


@pytest.mark.parametrize("revision", [None, hub.COMMIT])
def test_a_cache_that_transformers_filled_is_enough_offline(folder, go_offline, revision):
    fill_the_cache_with_transformers()
    go_offline()
    checkpoint = find(REPOSITORY, revision=revision, served_model_name=("mill",))
    assert not (checkpoint.folder / "trainer_state.json").exists()
    assert checkpoint.key() == find(folder, served_model_name=("mill",)).key()
    assert len(checkpoint.weight_files()) > 1
    assert draft_card(checkpoint, EngineSettings()).defaults.temperature == 0.6
    assert Tokenizer(checkpoint).render(Chat(messages=MESSAGES, tools=TOOLS)) == "grind: hello"


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tool_use.jinja", "generation_config.json", "tokenizer.json"]
)
def test_offline_a_file_that_would_be_applied_must_be_in_the_cache(go_offline, name):
    snapshot_download(REPOSITORY, ignore_patterns=[f"*{name}"])
    go_offline()
    with pytest.raises(StartupError, match=f"the cache lacks.*{name}"):
        draft_card(find(REPOSITORY), EngineSettings())


def test_offline_a_missing_part_of_the_model_key_is_warned_of(folder, go_offline, caplog):
    (folder / "vocab.txt").write_text("unused")
    fill_the_cache_with_transformers()
    go_offline()
    find(REPOSITORY)
    assert "another model key" in caplog.text
    assert "vocab.txt" in caplog.text


def test_the_whole_file_is_downloaded_in_place_of_stale_shards(folder, go_offline):
    (folder / "model.safetensors").write_text("newer")
    [path] = find(REPOSITORY).weight_files()
    assert path.read_text() == "newer"
    assert list(path.parent.glob("*.safetensors")) == [path]
