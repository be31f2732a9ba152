import json

import pytest
import torch

from hotloop.measure import main, timing
from hotloop.measure.call_modes import CALL_MODES, get_available_modes
from hotloop.ops.registry import REGISTRY


def test_every_call_mode_is_timed(device, capsys):
    assert main(["silu_and_mul", "--case", "1x3072", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row.pop("bytes") == 3 * 3072 * 2
    assert (row.pop("op"), row.pop("case")) == ("silu_and_mul", "1x3072")
    assert list(row) == ["floor", *get_available_modes(device)]
    assert all(time_us > 0 for time_us in row.values())
    assert device.type == "cpu" or set(CALL_MODES) < set(row)


def test_every_op_can_be_timed(capsys, monkeypatch):
    monkeypatch.setattr(timing, "MAX_SET_COUNT", 2)
    for op in REGISTRY.values():
        assert op.benchmarks, f"{op.name} has no benchmark cases"
        case = next(iter(op.samples))
        main([op.name, "--case", case, "--way", "wrapper"])
        header, row = capsys.readouterr().out.splitlines()
        assert header.split() == ["floor", "wrapper"]
        assert row.split()[:2] == [op.name, case]


def test_data_dependent_reference_can_be_compiled(device, capsys):
    main(["sample", "--case", "1x151936", "--way", "compiled-reference", "--json"])
    assert json.loads(capsys.readouterr().out)["compiled-reference"] > 0


def test_list_prints_the_cases(capsys):
    main(["--list", "silu_and_mul"])
    assert capsys.readouterr().out.split()[1:] == list(REGISTRY["silu_and_mul"].benchmarks)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["silu"], "unknown op 'silu'"),
        (["silu_and_mul", "--case", "2x2"], "unknown case '2x2'"),
        (["--device", "cpu", "--way", "replayed"], "needs a CUDA device"),
    ],
)
def test_invalid_arguments_are_named(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_graph_timer_replays_every_input_set(monkeypatch):
    # A descheduled process would count as a slow call, for which the graph has fewer calls.
    measure_wall_us = timing.measure_wall_us
    monkeypatch.setattr(timing, "measure_wall_us", lambda *args: min(measure_wall_us(*args), 1))
    counts = torch.zeros(5, device="cuda")
    replay_count = (
        len(timing.measure_graph_us(lambda index: counts[index].add_(1), set_count=5)) + 1
    )
    assert counts[1:].tolist() == [10 * replay_count] * 4
