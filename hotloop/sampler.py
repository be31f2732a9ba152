"""The sampling ops as an `nn.Module`, with the interface of vLLM's sampler."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from hotloop import ops


@dataclass
class SamplingMetadata:
    """Per-row settings, each [B]. `pos` is the RNG offset, which the ops call `positions`."""

    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    seeds: Tensor
    pos: Tensor
    max_num_logprobs: int | None = None


class LogprobsTensors(NamedTuple):
    logprob_token_ids: Tensor  # [B, 1 + n]: the sampled token, then the top n
    logprobs: Tensor  # [B, 1 + n], after temperature and filters
    selected_token_ranks: Tensor  # [B], zero-based


class SamplerOutput(NamedTuple):
    sampled_token_ids: Tensor  # [B, 1]
    logprobs_tensors: LogprobsTensors | None


class Sampler(nn.Module):
    def forward(self, logits: Tensor, sampling_metadata: SamplingMetadata) -> SamplerOutput:
        settings: dict[str, Any] = dict(
            temperature=sampling_metadata.temperature,
            seeds=sampling_metadata.seeds,
            positions=sampling_metadata.pos,
            top_k=sampling_metadata.top_k,
            top_p=sampling_metadata.top_p,
        )
        num_logprobs = sampling_metadata.max_num_logprobs
        if num_logprobs is None:
            return SamplerOutput(ops.sample(logits, **settings)[:, None], None)
        result = ops.sample_with_logprobs(logits, num_logprobs=num_logprobs, **settings)
        logprobs_tensors = LogprobsTensors(result.token_ids, result.logprobs, result.ranks)
        return SamplerOutput(result.token_ids[:, :1].clone(), logprobs_tensors)
