"""The commands' input and output files: listing them, reporting a failure, and never overwriting one."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from minicnn.cli.runner import USER_ERRORS, describe_error, print_message
from minicnn.progress import create_progress_bar


class FailureLog:
    """Reports each invalid input on one line, so that a command can process the others."""

    def __init__(self) -> None:
        self.exit_status = 0

    def report(self, error: Exception, path: Path | None = None) -> None:
        message, self.exit_status = describe_error(error), 1
        print_message(message if path is None or str(path) in message else f"{path}: {message}")

    @contextmanager
    def catch_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except USER_ERRORS as error:
            self.report(error, path)


def expand_inputs(
    inputs: Iterable[Path], list_directory: Callable[[Path], list[Path]], log: FailureLog
) -> list[tuple[Path, Path]]:
    """Return (file, its path relative to the input) for each file in `inputs`, and in its directories."""
    files = []
    for path in inputs:
        with log.catch_errors(path):
            root, members = (path, list_directory(path)) if path.is_dir() else (path.parent, [path])
            files += [(file, file.relative_to(root)) for file in members]
    return files


def show_file_progress[File](files: Sequence[File]) -> Iterable[File]:
    is_shown = len(files) > 1 and sys.stderr.isatty()
    return create_progress_bar(files, unit="file", leave=False) if is_shown else files


@contextmanager
def create_output_file(path: Path, numbers: Iterator[int] | None = None) -> Iterator[Path]:
    """Create an empty file under the first unused name of `a.jpg`, `a2.jpg`, ... An error deletes it again.

    Outputs with one `path` can share the iterator `numbers`, so that the search need not restart from 1.
    """
    names = (path.with_stem(f"{path.stem}{n if n > 1 else ''}") for n in numbers or itertools.count(1))
    target = next(name for name in names if not os.path.lexists(name))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(exist_ok=False)
    try:
        yield target
    except BaseException:
        target.unlink(missing_ok=True)
        raise
