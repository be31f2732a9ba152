"""The `hotloop` command. It imports torch only after it has read the arguments and the input."""

import os
import sys
import warnings
from collections.abc import Sequence

from hotloop.cli.arguments import DEFAULT_MODEL, create_parser
from hotloop.cli.check import run_check
from hotloop.cli.generate import run_generate
from hotloop.cli.terminal import format_error, print_diagnostic

__all__ = ["DEFAULT_MODEL", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 if a request or the check failed, or 2 for invalid input."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["bench"]:
        from hotloop import measure

        return measure.main(arguments[1:])
    options = create_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            return run_generate(options) if options.command == "generate" else run_check(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Python flushes stdout again at exit, which would raise again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        print_diagnostic(format_error(error))
        return 2


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print_diagnostic(str(message))
