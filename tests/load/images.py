"""`python -m tests.load.images` times a first token for an image beside Transformers' `generate`.

Both begin with the bytes of a JPEG file. It also finds the longest pause in another stream.
"""

import io
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
import transformers
from PIL import Image

from tests.load.kv_store import report
from tests.support.api import Api
from tests.support.processes import Service
from tests.support.vision import SMOL_VLM, file_of, picture, question, user

RUNS = 5
SIZE = 1600, 1200
QUESTIONS = {"new image": "What is in this picture?", "second question": "Which colours has it?"}
DTYPES = torch.bfloat16, torch.float32  # The first is the checkpoint's, and so the default.
IDLE_TOKENS = 50


def photo(seed):
    return file_of(picture(seed, SIZE), "JPEG", quality=90)


def milliseconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - began) * 1000


def ours(api, file, text):
    api.ask(messages=question(file, text=text), max_tokens=1, temperature=0)


def theirs(model, processor, file, text):
    image = Image.open(io.BytesIO(file))
    prompt = processor.apply_chat_template([user(image, text)], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1, do_sample=False)


def first_tokens(api):
    """The first run warms both up, and is left out."""
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    models = {dtype: load(SMOL_VLM, dtype=dtype) for dtype in DTYPES}
    times = defaultdict(list)
    for run in range(1 + RUNS):
        file = photo(run)
        for name, text in QUESTIONS.items():
            times[f"Tailrace, {name}"].append(milliseconds(ours, api, file, text))
            for dtype, model in models.items():
                took = milliseconds(theirs, model, processor, file, text)
                times[f"Transformers in {dtype}, {name}"].append(took)
    report({name: values[1:] for name, values in times.items()}, "ms")


def gaps_in_a_stream(api, disturb):
    """Return the longest gap between two tokens before `disturb` runs, and while it does."""
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
    arrivals = []
    disturbance = None
    with (
        ThreadPoolExecutor() as threads,
        api.http.stream("POST", "/v1/completions", json=body) as sse,
    ):
        for line in sse.iter_lines():
            if not line.startswith("data: "):
                continue
            arrivals.append(time.perf_counter() * 1000)
            if len(arrivals) == IDLE_TOKENS:
                disturbance = threads.submit(disturb)
            if disturbance and disturbance.done():
                break
    disturbance.result()
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return max(gaps[: IDLE_TOKENS - 1]), max(gaps[IDLE_TOKENS - 1 :])


def pauses(api):
    other = Api(api.url)
    longest = defaultdict(list)
    for run in range(RUNS):
        file = photo(100 + run)
        alone, beside_image = gaps_in_a_stream(api, lambda file=file: ours(other, file, "What?"))
        prompt = [10 + run] * 880
        _, beside_text = gaps_in_a_stream(
            api, lambda ids=prompt: other.ask(prompt=ids, max_tokens=1)
        )
        longest["the longest pause alone"].append(alone)
        longest["beside a new image"].append(beside_image)
        longest["beside a text of as many tokens"].append(beside_text)
    report(longest, "ms")


def main():
    with Service("serve", SMOL_VLM, "--port=0") as server:
        api = Api(server.url)
        first_tokens(api)
        pauses(api)


if __name__ == "__main__":
    main()
