"""Progress bars for terminals and notebooks."""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

lazy from tqdm.auto import tqdm


def hide_progress_bars() -> AbstractContextManager[Any]:
    """A context in which to print without corrupting a progress bar. It imports nothing if there is none."""
    return tqdm.external_write_mode() if "tqdm.auto" in sys.modules else nullcontext()


def create_progress_bar(*args: Any, **kwargs: Any) -> Any:
    """Return `tqdm(*args, **kwargs)`. tqdm is imported lazily, because prediction does not need it."""
    with warnings.catch_warnings():
        # In a notebook without ipywidgets the bar is plain text, which needs no warning.
        warnings.filterwarnings("ignore", "IProgress not found")
        progress_bar_class = tqdm  # The first use runs the import.
    return progress_bar_class(*args, **kwargs)
