"""The command's progress bar, on stderr."""

import sys
import time


class ProgressBar:
    """Shows the finished requests, their output tokens per second, and the time left.

    tqdm omits frequent updates; `flush` shows them.
    """

    def __init__(self, total_count: int, finished_count: int) -> None:
        from tqdm import tqdm

        self._token_count = 0
        self._start_time = time.monotonic()
        self._bar = tqdm(
            total=total_count,
            initial=finished_count,
            bar_format="{l_bar}{bar}| {n}/{total} requests{postfix}, {remaining} left",
            mininterval=0.1 if sys.stderr.isatty() else 10,
            miniters=1,
            smoothing=0,  # requests finish in bursts, so the overall rate predicts best
            leave=False,
        )
        self._is_stale = False

    def add_request(self, token_count: int) -> None:
        self._token_count += token_count
        token_rate = self._token_count / (time.monotonic() - self._start_time)
        self._bar.set_postfix_str(f"{token_rate:,.0f} tokens/s", refresh=False)
        self._is_stale = not self._bar.update()

    def clear(self) -> None:
        self._bar.clear()
        self._is_stale = True

    def flush(self) -> None:
        if self._is_stale:
            self._bar.refresh()
            self._is_stale = False

    def close(self) -> None:
        self._bar.close()
