"""Reruns the kernel tests in subprocesses: between guard pages, and for other SIMD instruction sets."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from minicnn.kernels.runtime.cpu import INSTRUCTION_SET
from tests.support.processes import get_python_output, needs_linux, run_python

pytestmark = [needs_linux, pytest.mark.slow]

GUARDED_PYTEST = "-m", "pytest", "-qx", "-p", "tests.support.guard_pages", "-p", "no:cacheprovider"
KERNEL_TESTS = [
    "tests/minicnn/kernels/test_accelerated_layers.py",
    "tests/minicnn/kernels/test_channel_kernels.py",
    "tests/minicnn/kernels/test_convolution_variants.py",
    "tests/minicnn/kernels/test_optimizers.py",
    "tests/minicnn/kernels/test_microkernel_shapes.py",
    "tests/minicnn/test_warping.py",
    "tests/hogsvm/test_features.py::test_the_kernel_matches_the_reference",
    "tests/hogsvm/test_features.py::test_a_crop_in_a_batch_does_not_see_its_neighbours",
    "tests/hogsvm/test_image_pyramid.py::test_the_kernel_resizes_as_the_reference_from_any_row_on",
    "tests/hogsvm/test_sliding_window.py",
    "tests/hogsvm/cnn/test_network_input.py",
    "tests/minicnn/keypoints/test_dataset.py",
    "tests/hogsvm/test_boxes.py::test_nms_matches_the_reference",
    "tests/hogsvm/test_svm.py::test_without_shrinking_the_kernel_matches_the_reference",
]


def test_no_kernel_accesses_memory_out_of_bounds():
    get_python_output(*GUARDED_PYTEST, *KERNEL_TESTS)


def test_microkernel_shapes_of_other_instruction_sets():
    def run_with_instruction_set(name):
        result = run_python(
            *GUARDED_PYTEST, "tests/minicnn/kernels/test_microkernel_shapes.py", MINICNN_SIMD=name
        )
        assert result.returncode == 0, f"MINICNN_SIMD={name}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"

    # Each process compiles its own kernels, so they run in parallel. SSE is covered by NEON's lane count and
    # AVX's microkernel shapes.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_with_instruction_set, {"avx512f", "avx", "neon"} - {INSTRUCTION_SET}))


@pytest.mark.parametrize("expression", ["values[3]", "get_pointer(values, -1)[0]"])
def test_guard_pages_detect_an_off_by_one_read(tmp_path, expression):
    script = tmp_path / "out_of_bounds.py"
    script.write_text(
        "import resource, numpy, tests.support.guard_pages\n"
        "from minicnn.kernels.runtime.jit import kernel\n"
        "from minicnn.kernels.runtime.simd import get_pointer\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"def read(values): return {expression}\n"
        "kernel(read)(numpy.ones(3, numpy.float32))\n"
    )
    assert run_python(script).returncode == -signal.SIGSEGV
