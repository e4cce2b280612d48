"""A part of stage 2: tiny models that read images, against Transformers in float32."""

import tempfile

import torch

from tests.support import vision
from tests.support.engines import answers
from tests.support.image_cores import ImageModel

FAMILIES = "qwen3-vl", "qwen3.5", "gemma3", "gemma4", "gemma4-unified", "idefics3"
TOLERANCE = 0.1  # of the log-probabilities, as a share of their spread


def check_images(target, family):
    with tempfile.TemporaryDirectory() as folder:
        vision.save(folder, family)
        ours = ImageModel(folder, target.ops(), torch.float16)
        oracle = vision.Oracle(folder, vision.load_processor(folder, family))
    messages = [vision.user(vision.picture(0, target.pick((70, 45), (24, 16))), "What?")]
    add = ours.add(messages, max_tokens=target.pick(8, 2), logprobs=20)
    core = ours.core(target.pick(24, 8), num_blocks=64, kv_dtype=torch.float16)
    [answer] = answers(core, [add])
    want = oracle.logprobs(oracle.inputs(messages), answer.tokens[:-1])[len(add.prompt) - 1 :]
    got = torch.tensor([each.top_logprobs for each in answer.logprobs])
    ids = torch.tensor([each.top_ids for each in answer.logprobs])
    error = ((got - want.gather(1, ids)).square().mean(1).sqrt() / want.std(1)).max().item()
    assert error <= TOLERANCE, f"it is off by {error:.3g} of the spread"
    return {"error": error}
