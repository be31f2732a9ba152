"""Measure hotloop end to end through `LLM.generate`.

python -m benchmarks.end_to_end --throughput --first-token --out qwen3-0.6b.json
python -m benchmarks.end_to_end --batches --throughput --kv-cache-dtype fp8
python -m benchmarks.end_to_end --batches        # start-up time only
"""

import functools
import json
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import workloads


def create_llm(
    model: str, layer_count: int | None = None, tokenizer: Any = None, **options: Any
) -> Any:
    """Return an `LLM` with one of the benchmarked architectures and random weights."""
    from hotloop import LLM

    config = workloads.get_model_config(model)
    config["num_hidden_layers"] = layer_count or config["num_hidden_layers"]
    defaults = dict(
        random_weights=True, prefix_caching=False, max_model_len=workloads.MAX_MODEL_LEN
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        if tokenizer is not None:
            tokenizer.save_pretrained(directory)
        return LLM(directory, **defaults | options)


def generate_tokens(
    llm: Any, prompts: list[list[int]], output_lengths: list[int], settings: dict[str, Any]
) -> list[int]:
    from hotloop import SamplingParams

    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, **settings) for length in output_lengths
    ]
    return [len(completion.token_ids) for completion in llm.generate(prompts, params)]


def describe_engine(llm: Any) -> dict[str, Any]:
    import torch

    return {
        "gpu": torch.cuda.get_device_name(llm.device),
        **{name: version(name) for name in ("torch", "triton")},
        "graph_mode": llm.graph_mode,
        "max_model_len": llm.max_model_len,
        **vars(llm.stats()),
    }


def main() -> None:
    parser = workloads.create_parser(__doc__)
    parser.add_argument("--kv-cache-tokens", type=int)
    parser.add_argument("--quantization", choices=["w8a8"])
    parser.add_argument("--graph-mode", default="auto")
    parser.add_argument("--static-kernels", action="store_true")
    args = parser.parse_args()
    names = "kv_cache_dtype", "kv_cache_tokens", "quantization", "graph_mode", "static_kernels"
    options = {name: getattr(args, name) for name in names}
    start_time = time.perf_counter()
    with create_llm(args.model, max_model_len=workloads.get_max_model_len(args), **options) as llm:
        workloads.run_workloads(
            functools.partial(generate_tokens, llm), args, start_time, lambda: describe_engine(llm)
        )


if __name__ == "__main__":
    main()
