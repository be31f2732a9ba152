"""A progress bar for the requests of one `generate` or `chat` call."""

import sys
import time

from tqdm import tqdm

from hotloop.engine.request import Request

_REFRESH_INTERVAL = 0.25  # seconds


def resolve_use_tqdm(use_tqdm: bool | None) -> bool:
    """Return `use_tqdm`, or for None whether stderr is a terminal."""
    if use_tqdm is None:
        return sys.stderr is not None and sys.stderr.isatty()
    if not isinstance(use_tqdm, bool):
        raise TypeError(f"use_tqdm must be True, False or None, not {use_tqdm!r}")
    return use_tqdm


def show_progress(requests: list[Request]) -> None:
    """Show finished requests, output tokens per second and time left, until all have finished."""
    start_time = time.perf_counter()
    unfinished = requests
    finished_token_count = 0
    # Without smoothing, because requests finish in bursts.
    with tqdm(total=len(requests), unit="request", file=sys.stderr, smoothing=0) as progress_bar:
        while unfinished:
            deadline = time.perf_counter() + _REFRESH_INTERVAL
            for request in unfinished:
                if not request.finished.wait(max(deadline - time.perf_counter(), 0)):
                    break
            previously_unfinished = unfinished
            unfinished = []
            running_token_count = 0
            for request in previously_unfinished:
                if request.finished.is_set():
                    finished_token_count += len(request.tokens) - request.prompt_length
                else:
                    running_token_count += len(request.tokens) - request.prompt_length
                    unfinished.append(request)
            elapsed_seconds = time.perf_counter() - start_time
            token_rate = (finished_token_count + running_token_count) / elapsed_seconds
            progress_bar.n = len(requests) - len(unfinished)
            progress_bar.set_postfix_str(f"{token_rate:,.0f} tokens/s")
