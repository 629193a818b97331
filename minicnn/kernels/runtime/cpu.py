"""The CPU that Numba compiles for: its SIMD instruction set, lane and register counts, and L2 cache."""

import os
from contextlib import suppress
from pathlib import Path

from llvmlite.binding import get_process_triple
from numba import config
from numba.core.codegen import get_host_cpu_features

# (float32 lanes per register, register count) by LLVM feature name, in order of preference.
REGISTER_FILES = {"avx512f": (16, 32), "avx": (8, 16), "neon": (4, 32), "sse": (4, 16)}
# The typical L2 cache of one core in kB, for systems that do not report it.
TYPICAL_L2_SIZES = {"avx512f": 1024, "avx": 512, "neon": 1024, "sse": 256}
L2_SIZE_FILE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


def _detect_instruction_set() -> str:
    # LLVM splits or widens vectors as needed, so tests can run any CPU's microkernel shapes on any other.
    if override := os.environ.get("MINICNN_SIMD"):
        if override not in REGISTER_FILES:
            raise ValueError(f"MINICNN_SIMD is {override!r}; expected one of {', '.join(REGISTER_FILES)}.")
        return override
    # Every 64-bit ARM CPU has NEON, but LLVM reports no features on Apple Silicon.
    if get_process_triple().startswith(("arm64", "aarch64")):
        return "neon"
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return next((name for name in REGISTER_FILES if f"+{name}" in features.split(",")), "sse")


def _read_l2_size() -> int:
    """Return the size of the L2 cache in kB. Under MINICNN_SIMD, it is that of the simulated CPU."""
    if not os.environ.get("MINICNN_SIMD"):
        with suppress(OSError, ValueError):
            return int(L2_SIZE_FILE.read_text().strip().removesuffix("K"))
    return TYPICAL_L2_SIZES[INSTRUCTION_SET]


INSTRUCTION_SET = _detect_instruction_set()
LANES, REGISTER_COUNT = REGISTER_FILES[INSTRUCTION_SET]
L2_FLOATS = _read_l2_size() * 1024 // 4  # Only plans use this: the cache of compiled kernels ignores it.
