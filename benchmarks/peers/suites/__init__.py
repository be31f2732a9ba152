"""The benchmark suites, by their `--suite` name."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from suites import decode, host, kv_write, relayout, roofline, sampling
from suites.case import Case, Implementations


class Suite(NamedTuple):
    create_cases: Callable[[], Iterator[Case]]
    get_implementations: Callable[[Case], Implementations]  # the peers' and the bandwidth bounds
    build_kernels: Callable[[], None] | None = None


SUITES = {
    "floors": Suite(roofline.create_roofline_cases, roofline.get_roofline_implementations),
    "kv_write": Suite(kv_write.create_kv_write_cases, kv_write.get_kv_write_implementations),
    "relayout": Suite(
        relayout.create_relayout_cases,
        relayout.get_relayout_implementations,
        relayout.build_relayout_kernels,
    ),
    "offload": Suite(
        host.create_offload_cases, host.get_offload_implementations, host.build_offload_kernels
    ),
    "reload": Suite(
        host.create_reload_cases, host.get_reload_implementations, host.build_offload_kernels
    ),
    "sampling": Suite(
        sampling.create_sampling_cases,
        sampling.get_sampling_implementations,
        sampling.build_sampling_kernels,
    ),
    "decode": Suite(
        decode.create_decode_cases, decode.get_decode_implementations, decode.build_decode_kernels
    ),
}
