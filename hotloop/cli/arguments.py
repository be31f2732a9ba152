"""The command-line flags."""

import argparse
import json
from typing import Any

import hotloop
from hotloop.cli.input_file import INPUT_FORMATS
from hotloop.engine.sampling_params import SamplingParams, format_value

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Flags = dict[str, dict[str, Any]]  # the arguments of `add_argument`, by option name


def _parse_integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        message = f"expected integers such as 1,2,4, not {format_value(text)}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_logit_bias(text: str) -> dict[int, float]:
    pairs = [part.split("=") for part in text.split(",")]
    try:
        return {int(token_id): float(bias) for token_id, bias in pairs}
    except ValueError:
        message = f"expected ID=BIAS,ID=BIAS, not {format_value(text)}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_max_tokens(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        message = f"expected an integer or none, not {format_value(text)}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"expected JSON, not {format_value(text)}: {error}"
        raise argparse.ArgumentTypeError(message) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {format_value(text)}")
    return value


_BOOLEAN: dict[str, Any] = dict(action=argparse.BooleanOptionalAction)
_INTEGER: dict[str, Any] = dict(type=int, metavar="N")
_FLOAT: dict[str, Any] = dict(type=float, metavar="X")
_INTEGER_LIST: dict[str, Any] = dict(type=_parse_integers, metavar="N,N")

_LLM_FLAGS: Flags = {
    "revision": dict(help="a hub model's branch, tag or commit (default: main)"),
    "device": dict(help="cpu, cuda or cuda:N (default: cuda if available)"),
    "dtype": dict(choices=["auto", "bfloat16", "float16", "float32"]),
    "quantization": dict(choices=["w8a8"], help="quantize a float checkpoint while loading"),
    "kv_cache_dtype": dict(choices=["auto", "fp8"]),
    "graph_mode": dict(choices=["auto", "eager", "piecewise", "full", "full_decode_only"]),
    "capture_sizes": dict(_INTEGER_LIST, help="the token counts that steps are padded to"),
    "fuse": dict(_BOOLEAN, help="run the fusion passes (default: on)"),
    "static_kernels": dict(_BOOLEAN, help="autotune kernels per capture size (default: off)"),
    "max_model_len": dict(_INTEGER, help="tokens of prompt and output (default: the model's)"),
    "max_batch_size": dict(_INTEGER, help="sequences per step (default: 256)"),
    "max_step_tokens": dict(_INTEGER, help="tokens per step; longer prompts use chunked prefill"),
    "page_size": dict(_INTEGER, help="tokens per KV page (default: 16)"),
    "kv_cache_tokens": dict(_INTEGER, help="size of the KV pool (default: from free memory)"),
    "gpu_memory_utilization": dict(_FLOAT, help="share of the GPU's memory to use, up to 1"),
    "host_cache_tokens": dict(_INTEGER, help="size of the host tier (default: 0)"),
    "prefix_caching": dict(_BOOLEAN, help="share the KV pages of equal prefixes (default: on)"),
    "random_weights": dict(_BOOLEAN, help="initialize the weights randomly, from config.json"),
    "tensor_parallel": dict(_INTEGER, help="processes, started by torchrun (default: 1)"),
}
_REPLICA_FLAGS: Flags = {
    "data_parallel": dict(_INTEGER, help="replicas of the model, under torchrun (default: 1)"),
}
_SAMPLING_FLAGS: Flags = {
    "n": dict(_INTEGER, help="samples per prompt (default: 1)"),
    "max_tokens": dict(
        type=_parse_max_tokens, metavar="N", help="none is up to --max-model-len (default: 256)"
    ),
    "min_tokens": dict(_INTEGER, help="tokens before a request may stop (default: 0)"),
    "temperature": dict(_FLOAT, help="0 is greedy (default: 1)"),
    "top_k": _INTEGER,
    "top_p": _FLOAT,
    "min_p": _FLOAT,
    "seed": dict(_INTEGER, help="default: a random seed per prompt"),
    "logprobs": dict(_INTEGER, help="in JSON output: the sampled token's logprob, and the top N"),
    "prompt_logprobs": dict(_INTEGER, help="like --logprobs, for the prompt's tokens"),
    "logprobs_mode": dict(choices=["raw", "processed"]),
    "stop": dict(action="append", metavar="TEXT", help="a stop string; repeatable"),
    "stop_token_ids": _INTEGER_LIST,
    "ignore_eos": _BOOLEAN,
    "repetition_penalty": _FLOAT,
    "presence_penalty": _FLOAT,
    "frequency_penalty": _FLOAT,
    "logit_bias": dict(type=_parse_logit_bias, metavar="ID=BIAS,ID=BIAS"),
    "skip_special_tokens": dict(_BOOLEAN, help="omit special tokens from the text (default: on)"),
    "json_schema": dict(type=_parse_json_object, metavar="JSON", help="the output's JSON schema"),
    "regex": dict(help="a regular expression that the whole output matches"),
    "choices": dict(action="append", metavar="TEXT", help="an allowed output; repeatable"),
    "grammar": dict(metavar="LARK", help="the output's grammar"),
}


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotloop", description=hotloop.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    generate = _add_model_command(commands, "generate", "complete prompts")
    generate.add_argument("--json", action="store_true", help="print one Completion per line")
    generate.add_argument("--chat", action="store_true", help="treat text prompts as user messages")
    generate.add_argument(
        "--output",
        metavar="FILE",
        help="append each result to this JSON Lines file as it finishes; rerun to resume",
    )
    _add_flag_group(generate, "replicas", _REPLICA_FLAGS)
    _add_flag_group(generate, "sampling", _SAMPLING_FLAGS)

    check = _add_model_command(commands, "check", "compare a graph mode's logprobs with eager's")
    check.add_argument("--max-tokens", default=32, help="default: %(default)s", **_INTEGER)

    commands.add_parser("bench", help="time the ops")  # `main` forwards its arguments
    return parser


def get_llm_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the `LLM` keywords that were given as flags."""
    return _select_options(options, _LLM_FLAGS | _REPLICA_FLAGS)


def create_sampling_params(options: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**_select_options(options, _SAMPLING_FLAGS))


def _select_options(options: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in flags}


def _add_model_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    usage = "%(prog)s [options] [PROMPT ...]"
    command = commands.add_parser(name, help=summary, description=summary, usage=usage)
    command.add_argument("prompts", nargs="*", metavar="PROMPT")
    command.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub id or a directory (default: %(default)s)"
    )
    command.add_argument(
        "--input", metavar="FILE", help="one prompt or JSON record per line; - is stdin"
    )
    command.add_argument("--input-format", choices=INPUT_FORMATS, default="auto")
    _add_flag_group(command, "runtime", _LLM_FLAGS)
    return command


def _add_flag_group(command: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    # An omitted flag is absent from the namespace, so the Python API's default applies.
    group = command.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for name, arguments in flags.items():
        group.add_argument("--" + name.replace("_", "-"), **arguments)
