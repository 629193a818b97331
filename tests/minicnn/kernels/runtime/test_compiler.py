"""The overrides of private methods of Numba's compiler. These tests detect a change there."""

import gc

import numpy as np
import pytest
from numba.core.errors import TypingError

from minicnn.kernels.runtime.jit import inline_kernel, kernel, subroutine

pytestmark = pytest.mark.slow


@inline_kernel
def add_seven(value):
    return value + 7


@subroutine
def fill_array(values, start):
    for index in range(len(values)):
        values[index] = add_seven(start + index)


@pytest.mark.parametrize("explicit_simd", [False, True])
def test_helpers_are_inlined_and_subroutines_are_not(explicit_simd, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    compiled = kernel(lambda values: fill_array(values, 1), explicit_simd)
    compiled(values := np.zeros(3, np.int64))
    assert values.tolist() == [8, 9, 10]
    [module] = compiled.inspect_llvm().values()
    definitions = [line for line in module.splitlines() if line.startswith("define")]
    assert not any("add_seven" in line for line in definitions)
    assert ["internal" in line for line in definitions if "fill_array" in line] == [True]
    assert list(tmp_path.rglob("*.nbc"))
    for helper in (add_seven, fill_array):
        assert all("define available_externally" in module for module in helper.inspect_llvm().values())


def test_garbage_collection_resumes_after_a_compile_error():
    with pytest.raises(TypingError):
        kernel(lambda value: value.missing)(1)
    assert gc.isenabled()
