import shutil

import grpc
import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tailrace import LLM
from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support.api import Api
from tests.support.checkpoints import edit_json, find
from tests.support.processes import Service

MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A mill.", "The wheel turns all night, é 🌊. " * 9, ""]
LONG = "water wheels grind grain " * 200


def test_embeddings_match_sentence_transformers_through_kafka(broker, prefix):
    want = SentenceTransformer(MINI, device="cpu").encode([*TEXTS, LONG])
    flags = "--kafka", broker, "--topic-prefix", prefix, "--reply-topics=shared", "--grpc-port=0"
    with Service("serve", MINI, "--port=0", *flags) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create
        for options in {}, {"encoding_format": "float"}:
            got = create(
                model=MINI,
                input=[*TEXTS, LONG],
                extra_body={"truncate_prompt_tokens": -1},
                **options,
            )
            np.testing.assert_allclose([each.embedding for each in got.data], want, atol=1e-4)
        with grpc.insecure_channel(server.says(r"gRPC +(\S+)")[1]) as channel:
            got = InferenceStub(channel).Embed(pb.EmbedRequest(texts=TEXTS))
        np.testing.assert_allclose(
            [list(each.values) for each in got.embeddings], want[:3], atol=1e-4
        )
        with pytest.raises(openai.BadRequestError, match="256 tokens"):
            create(model=MINI, input=LONG)
        with pytest.raises(openai.BadRequestError, match="dimensions must be at most 384"):
            create(model=MINI, input="a", dimensions=385)
        assert "embedding model" in Api(server.url).post(prompt="a").json()["error"]["message"]


def test_another_pooling_from_python(tmp_path):
    (checkpoint := find(MINI)).fetch_more(["model.safetensors", "1_Pooling/config.json"])
    shutil.copytree(checkpoint.folder, tmp_path, dirs_exist_ok=True)
    changes = {
        "pooling_mode_cls_token": True,
        "pooling_mode_mean_tokens": False,
        "pooling_mode_max_tokens": True,
    }
    edit_json(tmp_path / "1_Pooling/config.json", **changes)
    with LLM(tmp_path) as llm:
        got = [each.outputs.embedding for each in llm.embed(TEXTS)]
    np.testing.assert_allclose(
        got, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), atol=1e-4
    )


def test_several_models_share_one_server_and_its_memory_through_kafka(broker, prefix, tiny):
    models = f"first={tiny}", f"second={tiny}", f"embedder={MINI}"
    flags = "--kafka", broker, "--topic-prefix", prefix, "--reply-topics=shared", "--port=0"
    with Service("serve", *models, *flags, "--kv-cache-memory-bytes=2GiB") as server:
        api = Api(server.url)
        first, second = (api.texts(model=name, prompt="a", seed=1) for name in ("first", "second"))
        assert first == second
        body = {"model": "embedder", "input": "a", "dimensions": 8}
        assert len(api.http.post("/v1/embeddings", json=body).json()["data"][0]["embedding"]) == 8
        assert server.output.count("fit in 1.00 GiB") == 2
