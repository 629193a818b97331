"""The disk cache of compiled kernels: its key, and its recovery from errors.

Numba's own key covers only the file that defines a kernel, although helpers and constants from other
modules are compiled into it. Ours also covers every project module which that file imports, directly or
indirectly. An edit therefore recompiles the kernels that it can affect, and no others.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from numba.core.caching import FunctionCache, NullCache

from minicnn.kernels.runtime.cpu import INSTRUCTION_SET

# Parsing the sources with `ast` would add tens of milliseconds to every start.
_IMPORT_STATEMENT = re.compile(r"\n *(?:lazy )?(?:from ([\w.]+) )?import (\((?:#.*|[^)#])*\)|.*)")
_COMMENT_OR_ALIAS = re.compile(r"#.*| as \w+")


class _ModuleSource(NamedTuple):
    digest: bytes
    imports: frozenset[str]


def compute_cache_key(function: Any) -> str:
    """A digest of everything that the function's machine code depends on, apart from its argument types."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    if not all(isinstance(value, Integral) for value in constants):
        variables = dict(zip(function.__code__.co_freevars, constants, strict=True))
        raise TypeError(f"The kernel {function.__name__} closes over {variables}; expected integers only.")
    # The line table holds the columns, which distinguish two lambdas on one line.
    position = function.__code__.co_firstlineno, function.__code__.co_linetable
    parts = hash_module_sources(function.__module__), position, constants, INSTRUCTION_SET
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def hash_module_sources(module_name: str) -> str:
    """A digest of a module's source and of all project modules that it depends on. Files are read once."""
    pending, sources = {module_name}, {}
    while pending:
        name = pending.pop()
        sources[name] = _read_module(name)
        pending |= sources[name].imports - sources.keys()
    return hashlib.sha256(b"".join(sources[name].digest for name in sorted(sources))).hexdigest()


@cache
def _read_module(name: str) -> _ModuleSource:
    if (path := _find_source(name)) is None:
        return _ModuleSource(b"", frozenset())  # Numba does not cache a function that has no source file.
    source = path.read_bytes()
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    project = {"minicnn", name.partition(".")[0]}
    imports = frozenset(_find_imports(source.decode(errors="replace"), package, project))
    return _ModuleSource(hashlib.sha256(source).digest(), imports)


def _find_imports(source: str, package: str, project: set[str]) -> Iterator[str]:
    """The modules that `source`, a module of `package`, imports from the top-level packages in `project`."""
    for origin, targets in _IMPORT_STATEMENT.findall("\n" + source):
        origin = resolve_name(origin, package) if origin.startswith(".") else origin
        for target in re.findall(r"[\w.*]+", _COMMENT_OR_ALIAS.sub("", targets)):
            if (origin or target).partition(".")[0] in project:
                name = f"{origin}.{target}" if origin else target
                yield name if not origin or _find_source(name) else origin


@cache
def _find_source(name: str) -> Path | None:
    """The source file of a module, which need not be imported yet. None if `name` is no module."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file) if Path(file).is_file() else None
    parent_name, _, child = name.rpartition(".")
    if not parent_name or (parent := _find_source(parent_name)) is None or parent.name != "__init__.py":
        return None
    candidates = parent.parent / child / "__init__.py", parent.with_name(f"{child}.py")
    return next(filter(Path.is_file, candidates), None)


class _RecoveringCache(FunctionCache):
    """Treats a corrupt file as a cache miss, and ignores a failed write."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The base method first imports all of Numba's compiler, and SciPy: a quarter of a short
            # command's time. Machine code without Numba's runtime (NRT) needs none of it.
            return self._load_overload(signature, context)
        except Exception:  # Unpickling a corrupt file can raise almost any type.
            with suppress(OSError):
                self.flush()  # Saving reads the index too, so replace it with an empty one.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def open_cache(function: Any) -> Any:
    """The function's cache in the first writable cache directory or, without one, a disabled cache."""
    try:
        return _RecoveringCache(function)
    except RuntimeError:
        return NullCache()
