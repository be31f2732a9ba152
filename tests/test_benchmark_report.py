import json
import runpy
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_hotloop_is_compared_with_the_fastest_correct_peer(tmp_path, capsys):
    def create_row(tokens, name, time_us, ok=True):
        return {"suite": "kv_write", "tokens": tokens, "name": name, "us": time_us, "ok": ok}

    rows = [
        create_row(1, "floor.convert", 1),
        create_row(1, "hotloop", 2),
        create_row(1, "slow", 32),
        create_row(1, "fast", 16),
        create_row(1, "wrong", 1, ok=False),
        create_row(8, "hotloop", 4),
        create_row(8, "slow", 2),
    ]
    (tmp_path / "results.json").write_text(json.dumps({"rows": rows}))
    main = runpy.run_path(str(BENCHMARKS / "report.py"))["main"]
    main([str(tmp_path / "results.json"), "--plots", str(tmp_path)])
    stdout = capsys.readouterr().out
    assert "| 1 | 1.00 | fast | 16.0 | 2.00 (8.00x) |" in stdout
    assert "geometric mean 2.00x, from 0.50x to 8.00x" in stdout
    assert "Failed or wrong: wrong" in stdout
    assert (tmp_path / "kv_write.png").read_bytes().startswith(b"\x89PNG")


def test_peer_harness_loads_without_a_gpu_or_the_peers():
    command = [sys.executable, BENCHMARKS / "peers/bench_kernels.py", "--help"]
    assert "--extra" in subprocess.check_output(command, text=True)
