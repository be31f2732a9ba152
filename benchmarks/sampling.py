"""Time the sampler over settings, shapes and real logits, and on the CPU against transformers.

    python -m benchmarks.sampling logits real.pt          # needs the model; saves its logits
    python -m benchmarks.sampling gpu --logits real.pt    # microseconds in a CUDA graph
    python -m benchmarks.sampling cpu                     # microseconds of wall time

A case differs from 151,936 bf16 logits at temperature 0.7 only in what its name says.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotloop import ops
from hotloop.measure.timing import Call, compute_set_count, measure_graph_us, measure_wall_us
from hotloop.ops.sampling.sample_inputs import create_sample_arguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 151936
TEMPERATURE = 0.7
BATCH_SIZES = (1, 64, 1024)
TOP_K_TOP_P = {"top_k": 50, "top_p": 0.9}
SETTINGS: dict[str, dict[str, Any]] = {
    "no filter": {},
    "k=50, p=0.9": TOP_K_TOP_P,
    **{f"k={k:,}": {"top_k": k} for k in (1, 20, 1000, 20000)},
    **{f"p={p}": {"top_p": p} for p in (0.5, 0.9, 0.99)},
    "min-p=0.05": {"min_p": 0.05},
    "k=50, p=0.9, 20 logprobs": TOP_K_TOP_P | {"num_logprobs": 20},
    "p=0.9, 20 logprobs": {"top_p": 0.9, "num_logprobs": 20},
    "p=0.9, 20 raw logprobs": {"top_p": 0.9, "num_logprobs": 20, "mode": "raw"},
    "mixed rows": {"mixed": True},
}
SHAPES: dict[str, dict[str, Any]] = {"fp32": {"dtype": torch.float32}} | {
    f"V={size:,}": {"vocab_size": size} for size in (32000, 50257, 262144)
}


def create_synthetic_logits(
    distribution: str,
    row_count: int,
    device: str,
    vocab_size: int = VOCAB_SIZE,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Flat rows are Gaussian. Peaked ones are Zipf, with a top probability of about a half."""
    noise = torch.randn(row_count, vocab_size, device=device)
    if distribution == "peaked":
        ranks = torch.rand_like(noise).argsort(1) + 1
        return (20 + TEMPERATURE * (0.2 * noise - 1.73 * ranks.log())).to(dtype)
    return (2 * noise).to(dtype)


def create_hotloop_call(
    source_logits: Tensor, batch_size: int, mixed: bool = False, **settings: Any
) -> tuple[Call, int]:
    """Return a call on `source_logits` repeated to `batch_size` rows, and its input set count."""
    device = source_logits.device
    set_count = 1
    if source_logits.is_cuda:
        set_count = min(compute_set_count(batch_size * source_logits[0].nbytes), 64)
    row_indices = torch.arange(set_count * batch_size, device=device) % len(source_logits)
    logits = source_logits[row_indices].split(batch_size)
    args = create_sample_arguments(device, batch_size, vocab_size=1)
    if mixed:
        settings = dict(top_k=args.top_k, top_p=args.top_p, min_p=args.min_p)
    else:
        args.temperature.fill_(TEMPERATURE)
        for name in settings.keys() & {"top_k", "top_p", "min_p"}:
            settings[name] = torch.full((batch_size,), settings[name], device=device)
    temperature = args.temperature
    seeds = args.seeds
    positions = [torch.full_like(seeds, set_index) for set_index in range(set_count)]
    op = ops.sample_with_logprobs if "num_logprobs" in settings else ops.sample

    def call_op(set_index: int) -> Any:
        return op(logits[set_index], temperature, seeds, positions[set_index], **settings)

    return call_op, set_count


def generate_gpu_cases(logits_path: Path | None) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    """Yield each case's name, logits and settings."""
    sources = {name: create_synthetic_logits(name, 128, "cuda") for name in ("peaked", "flat")}
    if logits_path:
        sources["SmolLM2"] = torch.load(logits_path).cuda()
    for source_name, logits in sources.items():
        for settings_name, settings in SETTINGS.items():
            yield f"{source_name}, {settings_name}", logits, settings
    for shape_name, shape in SHAPES.items():
        logits = create_synthetic_logits("peaked", 128, "cuda", **shape)
        yield f"peaked, k=50, p=0.9, {shape_name}", logits, TOP_K_TOP_P


def print_gpu_timings(logits_path: Path | None) -> None:
    print(f"| Logits and settings | {' | '.join(f'Batch {size}' for size in BATCH_SIZES)} |")
    for name, logits, settings in generate_gpu_cases(logits_path):
        cells = []
        for batch_size in BATCH_SIZES:
            call, set_count = create_hotloop_call(logits, batch_size, **settings)
            cells.append(f"{statistics.median(measure_graph_us(call, set_count)):.1f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def create_transformers_call(logits: Tensor, **settings: Any) -> Callable[[int], Tensor]:
    import transformers as hf

    warper_classes = {"top_k": hf.TopKLogitsWarper, "top_p": hf.TopPLogitsWarper}
    filters = [warper_classes[name](value) for name, value in settings.items()]
    processors = hf.LogitsProcessorList([hf.TemperatureLogitsWarper(TEMPERATURE), *filters])
    return lambda _: torch.multinomial(processors(None, logits.float()).softmax(1), 1)


def print_cpu_timings() -> None:
    print("| Logits and settings | Batch | transformers | hotloop |")
    cases = itertools.product(("peaked", "flat"), ("no filter", "k=50, p=0.9", "p=0.9"), (1, 16))
    for distribution, settings_name, batch_size in cases:
        logits = create_synthetic_logits(distribution, batch_size, "cpu")
        settings = SETTINGS[settings_name]
        transformers_call = create_transformers_call(logits, **settings)
        hotloop_call, _ = create_hotloop_call(logits, batch_size, **settings)
        cells = [
            f"{statistics.median(measure_wall_us(call, 1) for _ in range(5)):,.0f}"
            for call in (transformers_call, hotloop_call)
        ]
        print(f"| {distribution}, {settings_name} | {batch_size} | {' | '.join(cells)} |")


def save_logits(path: Path) -> None:
    """Save the model's logits for the 32 tokens that it generates after each of two prompts."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = tokenizer(["Once upon a time", "def is_prime(n):"], padding=True, return_tensors="pt")
    output_options = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**prompts, do_sample=True, max_new_tokens=32, **output_options)
    torch.save(torch.cat(output.logits).bfloat16(), path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("logits").add_argument("path", type=Path)
    commands.add_parser("gpu").add_argument("--logits", type=Path)
    commands.add_parser("cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.command == "logits":
        save_logits(options.path)
    elif options.command == "gpu":
        print_gpu_timings(options.logits)
    else:
        print_cpu_timings()


if __name__ == "__main__":
    main()
