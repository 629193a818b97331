"""Running a subcommand: its exit status, error messages and output."""

import argparse
import atexit
import errno
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba.core import event
from PIL import Image

from minicnn.images import MAX_PIXELS
from minicnn.progress import hide_progress_bars

# The errors that invalid input or a missing extra raises. Any other is a bug, and keeps its traceback.
USER_ERRORS = (
    *(OSError, ValueError, FloatingPointError, MemoryError, Image.DecompressionBombError),
    ModuleNotFoundError,
)


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the chosen subcommand's `action(options)`, and return the exit status."""
    options = parser.parse_args(arguments)
    atexit.register(gc.freeze)  # The interpreter would collect Numba's many objects before it exits.
    try:
        with (
            event.install_listener("numba:compile", _CompileNotice()),
            warnings.catch_warnings(),
            _override_pixel_limit(),
        ):
            warnings.showwarning = lambda message, *_, **__: print_message(f"warning: {message}")
            return options.action(options) or 0
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except USER_ERRORS as error:
        print_message(f"{parser.prog}: {describe_error(error)}")
        return 1


def print_message(message: str) -> None:
    """Write one line to standard error, without corrupting a progress bar."""
    with hide_progress_bars():
        print(" ".join(message.splitlines()), file=sys.stderr)


def print_result(result: object) -> None:
    """Write to standard output and flush, so that a closed pipe raises BrokenPipeError here."""
    try:
        with hide_progress_bars():
            print(result, flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # What Windows reports for a closed pipe.
            raise BrokenPipeError from error
        raise


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Pillow's default limit rejects a phone's 200 megapixels. The library leaves it to its caller."""
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


def describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):  # Pillow's message names twice the limit.
        return f"The image has too many pixels; the limit is {MAX_PIXELS:,}."
    return str(error)


class _CompileNotice(event.Listener):
    """Explains the delay when Numba first compiles."""

    was_printed = False

    def on_start(self, event: Any) -> None:
        if not self.was_printed:
            self.was_printed = True
            print_message("Compiling for this CPU, which takes about ten seconds. Later runs start at once.")

    def on_end(self, event: Any) -> None:
        pass
