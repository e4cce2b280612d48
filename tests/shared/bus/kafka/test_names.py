"""Names that are made from a model's name. Running fleets depend on them, so they never change."""

import pytest

from tailrace_shared.bus.kafka.names import LEGAL_TOPIC, TopicNames
from tailrace_shared.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("model_name", "key", "waiting_topic"),
    [
        ("Qwen/Qwen2.5-0.5B", "qwen2-5-0-5b-b3a114d75991", "t.waiting.qwen2-5-0-5b-748d63979d99"),
        ("models/tiny/", "tiny-445d494f30b1", "t.waiting.model-4e43b5adae47"),
        ("模型", "model-c98e118e0a43", "t.waiting.model-afb503b4ef9b"),
        (
            "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx_long",
            "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-38c461156013",
            "t.waiting.xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-f76397a9d594",
        ),
    ],
)
def test_keys_and_waiting_topics_keep_their_names(tmp_path, model_name, key, waiting_topic):
    checkpoint = Checkpoint(model_name, (model_name,), folder=tmp_path, tokenizer_folder=tmp_path)
    assert checkpoint.key() == key
    assert TopicNames("t").waiting("t.jobs", model_name) == waiting_topic
    assert LEGAL_TOPIC.fullmatch(waiting_topic)
