"""An injected fault, to show that the logprob comparison can fail."""

from unittest import mock

from hotloop.engine.graphs import GraphRunner
from tests.models import model_helpers


def drop_kv_writes(layer_index):
    """Return a context in which one layer of an eager `LLM` writes no keys or values."""
    original_warm_up = GraphRunner.warm_up

    def warm_up(runner, check_open):
        if runner._config.graphs.mode == "eager":
            model_helpers.drop_kv_writes(runner.model.layers[layer_index])
        original_warm_up(runner, check_open)

    return mock.patch.object(GraphRunner, "warm_up", warm_up)
