"""Takes conversations with images through the real gateway code into a core of this process."""

import asyncio
from dataclasses import replace

import torch

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.core.vision_setup import find_vision
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.tracked_request import images_of
from tailrace_gateway.frontend import catalog
from tailrace_gateway.settings import FrontendSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.fleet import IMAGES
from tests.support.checkpoints import find
from tests.support.engines import for_model
from tests.support.frontends import SilentBus, make_call, make_frontend


def image_frontend(folder, media=None, context=512, **model_settings):
    settings = FrontendSettings(media=media) if media else FrontendSettings()
    model = catalog.load_model(find(folder, **model_settings), settings)
    return make_frontend(model, SilentBus({"max_model_len": context, "features": [IMAGES]}))


class ImageModel:
    def __init__(self, folder, ops=None, dtype=None, **options):
        checkpoint = find(folder)
        ops = ops or load_ops("cpu", threads=1)
        vision = find_vision(checkpoint, EngineSettings(), Shard())
        self.model = load_model(checkpoint, ops, dtype, tower_modules=vision.modules, **options)
        self.tower = vision.load(ops, dtype)
        self.spec = vision.spec
        self.frontend = image_frontend(folder)

    def core(self, chunk, *, num_blocks=400, kv_dtype=torch.float32, proposer=None, **config):
        config = SchedulerConfig(num_blocks, 16, 4, chunk, images=self.spec, **config)
        config = for_model(config, self.model, kv_dtype)
        runner = ModelRunner(self.model, config, 512, kv_dtype)
        return EngineCore(Scheduler(config, self.tower), runner, proposer=proposer)

    def add(self, messages, number=0, mm_processor_kwargs=None, **sampling):
        fields = {"messages": messages, "mm_processor_kwargs": mm_processor_kwargs}
        [request] = asyncio.run(make_call(self.frontend, **fields)).requests
        sampling = replace(Sampling(max_tokens=6, logprobs=0), **sampling)
        return AddRequest(number, list(request.prompt), sampling, images=images_of(request))
