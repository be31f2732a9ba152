"""`load_weights` writes in place, and applies all of an update or none of it."""

import signal

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hotloop.models import load_model, parse_config, random_model
from tests.models.model_helpers import (
    DEEPSEEK,
    QWEN3_MOE,
    STEPS,
    assert_logits_match,
    assert_parameters_equal,
    bind_pool,
    create_reference_model,
    edit_tensors,
)

UP_PROJ = "model.layers.1.mlp.up_proj.weight"
KV_SCALE_NAMES = [f"model.layers.{index}.self_attn.kv_scale" for index in range(2)]


@pytest.fixture
def directory(tmp_path):
    create_reference_model(head_dim=8).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def new_weights():
    return create_reference_model(seed=1, head_dim=8).state_dict()


def create_random_model(reference, **options):
    config = parse_config(reference.config.to_dict())
    return random_model(config, dtype=torch.float32, **options)


def iterate_with_reused_buffer(tensors):
    """Yield as a trainer does that gathers each weight into the same buffer."""
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("convert", [dict, dict.items, iterate_with_reused_buffer])
@pytest.mark.parametrize("tied", [False, True])
def test_weights_are_updated_in_place(tmp_path, convert, tied):
    old, new = (
        create_reference_model(seed=seed, head_dim=8, tie_word_embeddings=tied) for seed in (0, 1)
    )
    old.save_pretrained(tmp_path)
    with torch.inference_mode():
        model = load_model(tmp_path)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    model.load_weights(convert(dict(new.state_dict())))
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert_logits_match(model, new, STEPS)


def test_fused_experts_are_updated_only_as_a_whole():
    reference = create_reference_model("qwen3_moe", **QWEN3_MOE)
    model = create_random_model(reference)
    tensors = reference.state_dict()
    model.load_weights(iterate_with_reused_buffer(tensors))
    name = "model.layers.1.mlp.experts.down_proj"
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        model.load_weights({name: tensors[name][4:]})
    assert_logits_match(model, reference)


def iterate_then_raise(pairs, error):
    yield from pairs
    raise error


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda pairs: [*pairs, ("policy.lm_head.weight", torch.ones(1))], "policy.lm_head"),
        (lambda pairs: iter([*pairs, (UP_PROJ, torch.ones(32))]), f"{UP_PROJ} must have shape"),
        (lambda pairs: [*pairs, (UP_PROJ, torch.ones(48, 32, device="meta"))], "must be dense"),
        (lambda pairs: [*pairs, (UP_PROJ, [1.0])], f"{UP_PROJ} must be a plain"),
        (lambda pairs: [*pairs, (UP_PROJ, torch.ones(48, 32))], "differ"),
        (lambda pairs: [*pairs, (KV_SCALE_NAMES[0], torch.zeros(()))], "positive scales"),
        (lambda pairs: [*pairs, torch.ones(2)], "pairs"),
        (lambda pairs: iterate_then_raise(pairs, OSError("connection lost")), "connection lost"),
        (lambda pairs: iterate_then_raise(pairs, KeyboardInterrupt("interrupted")), "interrupted"),
    ],
)
def test_an_error_before_the_first_write_changes_nothing(directory, new_weights, corrupt, message):
    model = load_model(directory)
    with pytest.raises((ValueError, TypeError, OSError, KeyboardInterrupt), match=message):
        model.load_weights(corrupt(list(new_weights.items())))
    assert_parameters_equal(model, load_model(directory))
    assert model.weights_version == 0


class CopyHook(TorchFunctionMode):
    """Calls `hook(copy_index)` before each `Tensor.copy_`."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook
        self.copy_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            self.copy_count += 1
            self.hook(self.copy_count - 1)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_an_exception_during_the_writes_is_raised_after_the_last_one(error_type):
    """This model has weights that take two copies, and its last copies are to derived weights."""
    reference = create_reference_model("deepseek_v2", **DEEPSEEK)
    tensors = reference.state_dict()
    expected = create_random_model(reference, quantization="w8a8")
    with CopyHook(lambda _: None) as counter:
        expected.load_weights(tensors)
    for failing_index in 0, 1, 2, counter.copy_count // 2, counter.copy_count - 1:

        def raise_once(copy_index, failing_index=failing_index):
            if copy_index == failing_index:
                raise error_type

        model = create_random_model(reference, quantization="w8a8")
        with pytest.raises(error_type), CopyHook(raise_once):
            model.load_weights(tensors)
        assert_parameters_equal(model, expected)
        assert model.weights_version == 1


def test_repeated_sigint_is_deferred_until_the_writes_finish(directory, new_weights):
    model = load_model(directory)
    expected = load_model(directory)
    expected.load_weights(new_weights)
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            pytest.raises(KeyboardInterrupt),
            CopyHook(lambda _: signal.raise_signal(signal.SIGINT)),
        ):
            model.load_weights(new_weights)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, original_handler)
    assert_parameters_equal(model, expected)


def test_a_write_that_keeps_failing_reports_an_incomplete_update(directory, new_weights):
    def raise_after_first_copy(copy_index):
        if copy_index > 0:
            raise torch.OutOfMemoryError

    model = load_model(directory)
    with pytest.raises(RuntimeError, match="both old and new"), CopyHook(raise_after_first_copy):
        model.load_weights(new_weights)


def test_kv_scales_are_replaced_or_cleared_with_the_weights(directory, new_weights):
    edit_tensors(directory, dict.fromkeys(KV_SCALE_NAMES, torch.tensor(2.0)))
    model = load_model(directory)
    pool = bind_pool(model, dtype=torch.float8_e4m3fn)
    model.load_weights({})
    with pytest.raises(ValueError, match="unexpected"):
        model.load_weights(new_weights | dict(other=torch.ones(1)))
    assert model.kv_scales.unique().tolist() == [2.0]

    new_scales = dict.fromkeys(KV_SCALE_NAMES, torch.tensor(0.5))
    for incomplete_scales in {}, {KV_SCALE_NAMES[0]: torch.tensor(4.0)}:
        model.load_weights(new_weights | new_scales)
        assert model.kv_scales.unique().tolist() == [0.5]
        assert torch.cat([*pool.k_scales, *pool.v_scales]).unique().tolist() == [0.5]
        model.load_weights(new_weights | incomplete_scales)
        assert model.kv_scales is None
