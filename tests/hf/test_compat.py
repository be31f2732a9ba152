"""These tests fail if a private API that `hotloop.compat.transformers_internals` uses changes."""

import pytest
import torch
import transformers
from torch import nn

from hotloop.compat import torch_internals, transformers_internals
from hotloop.hf.path_selection import CACHE_NAME
from tests.hf.generation_helpers import PROMPT_LENGTH, generate_with_transformers


def capture_call(model, **options):
    """Return what a `custom_generate` function receives, and what it has to read from the stack."""

    def decode(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        return input_ids, generation_config, kwargs, transformers_internals.get_withheld_arguments()

    return generate_with_transformers(model, custom_generate=decode, **options)


def test_streamer_and_synced_gpus_are_withheld_but_on_the_stack(model):
    class Streamer:
        def put(self, token_ids):
            pass

    streamer = Streamer()
    _, _, model_kwargs, withheld = capture_call(model, streamer=streamer, synced_gpus=True)
    assert withheld == (streamer, True)
    assert not {"streamer", "synced_gpus"} & model_kwargs.keys(), "the stack walk is unnecessary"
    with pytest.raises(TypeError, match="custom_generate"):
        transformers_internals.get_withheld_arguments()


@pytest.mark.parametrize("cache", [None, transformers.DynamicCache()])
def test_user_cache_is_distinguished(model, cache):
    _, _, model_kwargs, _ = capture_call(model, **{CACHE_NAME: cache})
    assert transformers_internals.is_user_cache(model_kwargs[CACHE_NAME]) == (cache is not None)


def test_prefill_and_model_kwargs_update(model):
    input_ids, config, model_kwargs, _ = capture_call(model)
    outputs = transformers_internals.run_prefill(model, input_ids, config, model_kwargs)
    model_kwargs = transformers_internals.update_model_kwargs(model, outputs, model_kwargs)
    assert model_kwargs[CACHE_NAME].get_seq_length() == PROMPT_LENGTH
    assert model_kwargs["attention_mask"].shape == (3, PROMPT_LENGTH + 1)
    assert model_kwargs["position_ids"][:, -1].tolist() == [1, 7, 4]


def test_attention_implementation(model):
    model.set_attn_implementation("eager")
    assert transformers_internals.get_attention_implementation(model.config) == "eager"


def test_decode_loop_override_is_detected(model):
    class CustomLoop(type(model)):
        def _sample(self, *args, **kwargs):
            return "custom"

    assert not transformers_internals.overrides_decode_loop(model)
    model.__class__ = CustomLoop
    assert generate_with_transformers(model) == "custom"
    assert transformers_internals.overrides_decode_loop(model)


def test_hooks_are_found():
    module = nn.Identity()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert torch_internals.get_forward_hooks(module) == [min, max]
    assert not torch_internals.has_global_forward_hooks()
    global_hooks = nn.modules.module
    for register in (
        global_hooks.register_module_forward_pre_hook,
        global_hooks.register_module_forward_hook,
    ):
        with register(min):
            assert torch_internals.has_global_forward_hooks()


def test_module_copy_shares_only_tensors():
    def fail(*_):
        raise AssertionError("the copy ran the original's hook or compiled call")

    original = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0))
    original[0].register_forward_pre_hook(fail)
    original[0].register_forward_hook(fail)
    original.compile(backend=fail)
    module_copy = torch_internals.copy_module_tree(original, config=None)
    x = torch.ones(2)
    assert torch.equal(module_copy(x), original[0].forward(x))
    assert module_copy[0] is not original[0]
    assert module_copy[0].weight is original[0].weight
    assert original[1].training


def test_marked_dimension_is_dynamic_in_the_first_trace():
    traces = []

    def record_trace(graph, example_inputs):
        traces.append(graph)
        return graph

    function = torch.compile(lambda x: x + 1, backend=record_trace)
    for size in 3, 5:
        x = torch.ones(size)
        torch_internals.maybe_mark_dynamic(x, 0)
        function(x)
    assert len(traces) == 1
