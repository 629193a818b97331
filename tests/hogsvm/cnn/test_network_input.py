import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hogsvm.kernels.network_input import build_input, build_input_reference

PAIRS = st.tuples(st.integers(0, 20), st.integers(0, 20))


@given(PAIRS, PAIRS, PAIRS, st.sampled_from([1, 2.5]), st.booleans())
def test_kernel_matches_the_reference(origin, size, padding, gain, is_float):
    size = size[0] + 1, size[1] + 1
    shape, padded_size = (tuple(np.add(size, extra).tolist()) for extra in (origin, padding))
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    arguments = pixels / np.float32(255) if is_float else pixels, origin, size, padded_size, gain
    np.testing.assert_allclose(build_input(*arguments), build_input_reference(*arguments), atol=1e-6)


@pytest.mark.parametrize(("origin", "padded_size"), [((1, 0), (4, 4)), ((0, -1), (4, 4)), ((0, 0), (4, 3))])
def test_region_out_of_bounds_is_rejected(origin, padded_size):
    with pytest.raises(ValueError, match="exceeds"):
        build_input(np.zeros((4, 4, 3), np.uint8), origin, (4, 4), padded_size, 1)
