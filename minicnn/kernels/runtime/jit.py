"""The decorators that compile kernels with Numba, just in time, and cache them on disk."""

from collections.abc import Callable
from typing import Any

import numba

from minicnn.kernels.runtime import compiler
from minicnn.kernels.runtime.cache import compute_cache_key, hash_module_sources, open_cache

# Kernels never allocate, so Numba's reference counting (NRT) is disabled. Its atomic updates would make
# threads contend for every array that they share.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SCALAR, _SIMD, _INLINE, _SUBROUTINE = map(
    compiler.create_pipeline_class,
    [compiler.ScalarLibrary, compiler.SimdLibrary, compiler.InlineLibrary, compiler.SubroutineLibrary],
)


def kernel(function: Callable[..., Any], explicit_simd: bool = False) -> Callable[..., Any]:
    """Compile `function` at its first call, and cache the machine code on disk.

    The kernel releases the GIL, checks no bounds and cannot allocate. It may close over integers only. With
    `explicit_simd`, LLVM does not vectorize its loops, which saves compile time.
    """
    # The name determines both the cache file and the symbol. Cached functions that share a symbol can run
    # each other's code.
    function.__qualname__ = f"{function.__name__}_{compute_cache_key(function)}"
    dispatcher = numba.njit(
        function, nogil=True, pipeline_class=_SIMD if explicit_simd else _SCALAR, **_OPTIONS
    )
    dispatcher._cache = open_cache(function)  # As `cache=True` does with Numba's own class.
    return dispatcher


def inline_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` inline into the kernels that call it. Python cannot call it."""
    return _compile_helper(function, _INLINE)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `inline_kernel`, but never inlined, so its loops do not compete with a caller's for registers."""
    return _compile_helper(function, _SUBROUTINE)


def _compile_helper(function: Callable[..., Any], pipeline_class: type) -> Callable[..., Any]:
    # Read the sources during the import: a closure becomes a kernel later, perhaps after they were edited.
    hash_module_sources(function.__module__)
    return numba.njit(function, no_cpython_wrapper=True, pipeline_class=pipeline_class, **_OPTIONS)
