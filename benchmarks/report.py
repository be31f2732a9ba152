"""Turn results of peers/bench_kernels.py into Markdown tables and plots.

    python benchmarks/report.py results.json [more.json ...] [--plots docs/images]

Names that start with "hotloop" are compared with the fastest peer. Names that start with "floor"
are bandwidth bounds.
A case is compared within one file, so within one run; a later file replaces an earlier one's case.
An implementation that failed or gave wrong output is listed and not compared.
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Label = tuple[tuple[str, Any], ...]

NON_LABEL_KEYS = {"suite", "name", "bytes", "error", "ok", "failed", "us", "min_max_us", "eager_us"}
SIZE_KEYS = ("batch", "context", "tokens", "pages")  # a plot's x axis; other keys select a panel
HEADINGS = {"us": "microseconds per call", "eager_us": "eager call, microseconds"}


@dataclass
class Comparison:
    label: Label
    bound_us: float | None
    hotloop_us: dict[str, float]
    peer_name: str
    peer_us: float


def is_valid(row: Row) -> bool:
    return "failed" not in row and row.get("ok", True)


def load_results(paths: Sequence[Path]) -> dict[str, dict[Label, list[Row]]]:
    suites: dict[str, dict[Label, list[Row]]] = defaultdict(dict)
    for path in paths:
        cases = defaultdict(list)
        for row in json.loads(path.read_text())["rows"]:
            label = tuple(item for item in row.items() if item[0] not in NON_LABEL_KEYS)
            cases[row["suite"], label].append(row)
        for (suite, label), rows in cases.items():
            suites[suite][label] = rows
    return suites


def compare_cases(cases: dict[Label, list[Row]], metric: str) -> Iterator[Comparison]:
    for label, rows in cases.items():
        times = {row["name"]: row[metric] for row in rows if metric in row and is_valid(row)}
        hotloop_times = {
            name: times.pop(name) for name in list(times) if name.startswith("hotloop")
        }
        bounds = [times.pop(name) for name in list(times) if name.startswith("floor")]
        if hotloop_times and times:
            # A bound's eager time is the overhead of Triton's launcher, which is no lower bound.
            bound = min(bounds, default=None) if metric == "us" else None
            fastest = min(times, key=times.__getitem__)
            yield Comparison(label, bound, hotloop_times, fastest, times[fastest])


def format_time(time_us: float | None) -> str:
    if time_us is None:
        return ""
    if time_us >= 100:
        return f"{time_us:,.0f}"
    return f"{time_us:.1f}" if time_us >= 10 else f"{time_us:.2f}"


def format_table(comparisons: list[Comparison]) -> Iterator[str]:
    names = list(
        dict.fromkeys(name for comparison in comparisons for name in comparison.hotloop_us)
    )
    has_bounds = any(comparison.bound_us for comparison in comparisons)
    header = list(dict(comparisons[0].label))
    if has_bounds:
        header.append("floor")
    header += ["fastest peer", "its time", *names]
    lines = [header, ["---"] * len(header)]
    for comparison in comparisons:
        cells = [str(value) for _, value in comparison.label]
        if has_bounds:
            cells.append(format_time(comparison.bound_us))
        cells += [comparison.peer_name, format_time(comparison.peer_us)]
        for name in names:
            if (time_us := comparison.hotloop_us.get(name)) is None:
                cells.append("")
            else:
                cells.append(f"{format_time(time_us)} ({comparison.peer_us / time_us:.2f}x)")
        lines.append(cells)
    yield from (f"| {' | '.join(cells)} |" for cells in lines)
    yield ""
    for name in names:
        yield format_summary(name, "cases", comparisons)
        sampled = [
            comparison
            for comparison in comparisons
            if dict(comparison.label).get("mode") != "greedy"
        ]
        if 0 < len(sampled) < len(comparisons):
            yield format_summary(name, "cases that are not greedy", sampled)


def format_summary(name: str, description: str, comparisons: list[Comparison]) -> str:
    ratios = [
        comparison.peer_us / comparison.hotloop_us[name]
        for comparison in comparisons
        if name in comparison.hotloop_us
    ]
    mean = statistics.geometric_mean(ratios)
    return (
        f"- {name}, {len(ratios)} {description}: geometric mean {mean:.2f}x, "
        f"from {min(ratios):.2f}x to {max(ratios):.2f}x."
    )


def save_plot(comparisons: list[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for comparison in comparisons:
        panels[
            ", ".join(f"{key}={value}" for key, value in comparison.label if key not in SIZE_KEYS)
        ].append(comparison)
    column_count = min(len(panels), 5)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(3.2 * column_count + 0.8, 2.8 * row_count + 0.4), layout="constrained")
    for panel_index, (title, cases) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_index, yscale="log")
        x_labels = [
            "x".join(str(value) for key, value in comparison.label if key in SIZE_KEYS)
            for comparison in cases
        ]
        axes.plot(
            x_labels,
            [comparison.peer_us for comparison in cases],
            "s-",
            color="tab:orange",
            label="fastest peer",
        )
        for name in cases[0].hotloop_us:
            axes.plot(
                x_labels,
                [comparison.hotloop_us.get(name) for comparison in cases],
                "o-",
                label=name,
            )
        axes.plot(
            x_labels,
            [comparison.bound_us for comparison in cases],
            ":",
            color="gray",
            label="floor",
        )
        axes.set_title(title, fontsize="small")
        axes.set_xlabel(" x ".join(key for key, _ in cases[0].label if key in SIZE_KEYS))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.supylabel(HEADINGS["us"], fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--plots", type=Path, help="a directory for one PNG per suite")
    options = parser.parse_args(argv)
    for suite, cases in load_results(options.results).items():
        for metric, heading in HEADINGS.items():
            if comparisons := list(compare_cases(cases, metric)):
                print(f"### {suite}: {heading}\n", *format_table(comparisons), "", sep="\n")
                if options.plots and metric == "us":
                    save_plot(comparisons, options.plots / f"{suite}.png")
        for label, rows in cases.items():
            for row in rows:
                if not is_valid(row):
                    print(f"Failed or wrong: {row['name']} in {suite}, {dict(label)}.\n")


if __name__ == "__main__":
    main()
