"""hotloop's implementation for the sampling suite of `peers/bench_kernels.py --extra FILE`."""

from collections.abc import Callable
from typing import Any

from hotloop import ops


def sampling(case: Any) -> dict[str, Callable[[int], Any]]:
    def get_arguments(set_index: int) -> tuple[Any, ...]:
        required_args = (
            case.logits[set_index],
            case.temperature,
            case.seeds,
            case.positions[set_index],
        )
        return *required_args, case.top_k, case.top_p

    def sample_with_logprobs(set_index: int) -> Any:
        output = ops.sample_with_logprobs(*get_arguments(set_index), None, case.num_logprobs)
        return output.token_ids[:, 0], output

    if case.num_logprobs is None:
        return {"hotloop": lambda set_index: ops.sample(*get_arguments(set_index))}
    return {"hotloop": sample_with_logprobs}
