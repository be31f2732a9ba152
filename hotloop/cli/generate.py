"""`hotloop generate`."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import hotloop
from hotloop.cli import data_parallel
from hotloop.cli.arguments import create_sampling_params, get_llm_options
from hotloop.cli.columns import rename_columns
from hotloop.cli.fingerprint import compute_fingerprint
from hotloop.cli.input_file import Record, read_records
from hotloop.cli.output_file import OutputFile, SampleKey, open_output_file
from hotloop.cli.progress import ProgressBar
from hotloop.cli.submission import complete_submissions, plan_submissions
from hotloop.cli.terminal import escape_control_characters, print_diagnostic, print_diagnostics

if TYPE_CHECKING:
    from hotloop import LLM, Completion

_SUCCESS_REASONS = "stop", "length"


def run_generate(options: argparse.Namespace) -> int:
    llm_options = get_llm_options(options)
    has_replicas = llm_options.get("data_parallel", 1) > 1
    is_distributed = has_replicas or llm_options.get("tensor_parallel", 1) > 1
    if is_distributed and os.getenv("RANK", "0") != "0":
        with hotloop.LLM(options.model, **llm_options) as llm:  # runs steps until rank 0 closes
            if has_replicas:
                data_parallel.serve_batches(llm)
        return 0
    params = create_sampling_params(options)
    records = read_records(options.prompts, options.input, options.input_format, params)
    if not records:
        raise ValueError("give a PROMPT, or --input FILE")
    if options.json or options.output is not None:
        _report_renamed_columns(records)
    sample_counts = [record.params.n for record in records]
    total_count = sum(sample_counts)

    finish_reasons: dict[SampleKey, str] = {}
    with contextlib.ExitStack() as stack:
        output_file = None
        if options.output is not None:
            fingerprint = compute_fingerprint(options, records)
            output_file = stack.enter_context(
                open_output_file(options.output, fingerprint, sample_counts)
            )
            finish_reasons.update(output_file.finish_reasons)
        if finish_reasons:
            print_diagnostic(f"{options.output} has {len(finish_reasons)}/{total_count} results")
        if len(finish_reasons) < total_count or is_distributed:  # other ranks wait for this LLM
            llm = stack.enter_context(hotloop.LLM(options.model, **llm_options))
            _generate_results(llm, options, records, output_file, finish_reasons)

    failed_indices = {
        index for (index, _), reason in finish_reasons.items() if reason not in _SUCCESS_REASONS
    }
    print(f"{len(records) - len(failed_indices)}/{len(records)} prompts completed", file=sys.stderr)
    if any(record.error for record in records):
        return 2
    return 1 if failed_indices else 0


def _generate_results(
    llm: "LLM",
    options: argparse.Namespace,
    records: Sequence[Record],
    output_file: OutputFile | None,
    finish_reasons: dict[SampleKey, str],
) -> None:
    """Complete and write the samples that `finish_reasons` lacks, and add them to it."""
    submissions = list(plan_submissions(records, finish_reasons))
    unprinted_keys = deque(key for submission in submissions for key in submission.keys)
    buffered_lines: dict[SampleKey, str] = {}  # finished before an earlier sample
    # `read_records` has reported the invalid records.
    reported_indices = {index for index, record in enumerate(records) if record.error}
    total_count = len(finish_reasons) + len(unprinted_keys)
    with contextlib.closing(ProgressBar(total_count, len(finish_reasons))) as progress_bar:
        replica_count = get_llm_options(options).get("data_parallel", 1)
        results = (
            data_parallel.complete_on_replicas(
                llm, submissions, options.chat, replica_count, progress_bar.flush
            )
            if replica_count > 1
            else complete_submissions(llm, submissions, options.chat, progress_bar.flush)
        )
        for key, completion in results:
            index, _ = key
            record = records[index]
            if output_file:
                output_file.append_result(index, _create_result(record, key, completion))
            elif options.json:
                buffered_lines[key] = json.dumps(_create_result(record, key, completion))
            else:
                buffered_lines[key] = _format_text(completion, has_text=llm.tokenizer is not None)
            finish_reasons[key] = completion.finish_reason
            progress_bar.add_request(len(completion.token_ids))
            if completion.finish_reason not in _SUCCESS_REASONS and index not in reported_indices:
                reported_indices.add(index)
                progress_bar.clear()
                reason = completion.error or f"finish_reason is {completion.finish_reason}"
                print_diagnostic(f"{record.location}: {reason}")
            while unprinted_keys and unprinted_keys[0] in buffered_lines:
                if sys.stdout.isatty():
                    progress_bar.clear()
                print(buffered_lines.pop(unprinted_keys.popleft()), flush=True)


@functools.cache
def _get_completion_fields() -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(hotloop.Completion))


def _get_output_columns(record: Record) -> dict[str, Any]:
    return rename_columns(record.columns, ("index", "job", *_get_completion_fields()))


def _report_renamed_columns(records: Sequence[Record]) -> None:
    warnings: dict[str, str] = {}
    for record in records:
        for name, output_name in zip(record.columns, _get_output_columns(record), strict=True):
            if name != output_name and name not in warnings:
                warnings[name] = (
                    f"{record.location}: {name!r} is a key of the output, so this column is"
                    f" written as {output_name!r}"
                )
    print_diagnostics(list(warnings.values()), "renamed columns")


def _create_result(record: Record, key: SampleKey, completion: "Completion") -> dict[str, Any]:
    result = _get_output_columns(record)
    result.update((name, getattr(completion, name)) for name in _get_completion_fields())
    result["prompt_index"], result["sample_index"] = key
    return result


def _format_text(completion: "Completion", has_text: bool) -> str:
    if not has_text:
        return " ".join(map(str, completion.token_ids))
    return escape_control_characters(completion.text) if sys.stdout.isatty() else completion.text
