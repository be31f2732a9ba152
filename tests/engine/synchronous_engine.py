"""An `EngineCore` over a tiny model, stepped by the test with no thread."""

from array import array

import numpy as np
import torch

from hotloop import SamplingParams, Stream
from hotloop.cache import HostTier
from hotloop.engine.config import GraphConfig, create_engine_config
from hotloop.engine.core import EngineCore
from hotloop.engine.executor import Executor
from hotloop.engine.kv_memory import create_pool
from hotloop.engine.model_runner import ModelRunner
from hotloop.engine.request import Request
from hotloop.models import parse_config, random_model
from tests.models.model_helpers import TINY

PAGE_SIZE = 4


class CyclicGrammar:
    """Allows `token_count` tokens, each congruent to the previous one plus 1, modulo 8."""

    def __init__(self, token_count):
        self.token_count = token_count
        self.token_ids = []

    @property
    def is_complete(self):
        return len(self.token_ids) == self.token_count

    def fill_bitmask(self, row):
        row.view(np.uint8)[:] = 1 << (self.token_ids[-1] + 1) % 8 if self.token_ids else 1

    def accept_token(self, token_id):
        self.token_ids.append(token_id)

    def assert_matches(self, token_ids):
        expected = [index % 8 for index in range(self.token_count)]
        assert [token_id % 8 for token_id in token_ids] == expected


class SynchronousEngine:
    """It keeps one step in flight, as on a GPU, so every interleaving there is reproducible."""

    def __init__(self, page_count=10, host_page_count=0, max_step_tokens=12, graphs=None):
        model_config = parse_config(TINY | dict(model_type="qwen3", head_dim=8))
        self.model = random_model(model_config, "cpu", torch.float32)
        for weight in self.model.parameters():  # large enough for a stale key to change a token
            weight.data.normal_(0, 0.5, generator=torch.Generator().manual_seed(weight.numel()))
        self.pool = create_pool(self.model, page_count, PAGE_SIZE, torch.float32)
        self.model.bind(self.pool)
        self.host_tier = None
        if host_page_count:
            self.host_tier = HostTier(self.pool, host_page_count, staging_bytes=2048)
        config = create_engine_config(self.pool, 4, None, max_step_tokens, graphs or GraphConfig())
        runner = ModelRunner(self.model, self.pool, config)
        runner.max_in_flight_steps = 1
        self.core = EngineCore(Executor(runner), self.pool, config, self.host_tier)
        self.scheduler = self.core.scheduler

    def submit(
        self, prompt, max_tokens, use_prefix_cache=True, stop_ids=(), grammar=None, **settings
    ):
        params = SamplingParams(**dict(seed=0, max_tokens=max_tokens) | settings)
        request = Request(
            array("i", prompt), params, len(prompt) + max_tokens, stop_ids, grammar=grammar
        )
        request.use_prefix_cache = use_prefix_cache
        self.core.add_request(request)
        return Stream(request, self.core.cancel_request)

    @torch.no_grad()
    def run_steps(self, max_step_count):
        for _ in range(max_step_count):
            if self.core.has_work:
                self.core.step()

    def run_to_completion(self, max_step_count=1000):
        self.run_steps(max_step_count)
        assert not self.core.has_work
        assert self.pool.allocator.free_pages == self.pool.pages
