"""Counts in place of times, for x86 CPUs that are not at hand: this compiles for them, and runs nothing."""

import inspect
import math
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numba
import numpy as np

from benchmarks.processes import run_in_new_process
from benchmarks.timing import Row
from minicnn.kernels.convolution import direct, selection
from minicnn.kernels.gemm import matmul
from minicnn.kernels.gemm.microkernel import MICROKERNEL_ROWS, ceil_div

AVX2 = "+64bit,+cmov,+sse2,+sse4.2,+avx,+avx2,+fma,+bmi,+bmi2"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
CPUS = {
    "znver3": ("avx", AVX2),
    "alderlake": ("avx", AVX2),
    "znver5": ("avx512f", AVX512),
    "sapphirerapids": ("avx512f", AVX512),
}
# The 3×3 convolutions of ResNet-18 on 224×224 images: input side, channels, filters, stride and count.
RESNET_LAYERS = [
    *((56 >> stage, 64 << stage, 64 << stage, 1, 3 + (stage == 0)) for stage in range(4)),
    *((56 >> stage, 64 << stage, 128 << stage, 2, 1) for stage in range(3)),
]


def run_benchmarks(data: Path | None) -> Iterator[Row]:
    if platform.machine() not in ("x86_64", "AMD64"):
        return
    for name, (instruction_set, features) in CPUS.items():
        settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "MINICNN_SIMD": instruction_set}
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.dict(os.environ, settings, NUMBA_CACHE_DIR=directory),
        ):
            yield from run_in_new_process(count_for_cpu, name)


def count_for_cpu(name: str) -> list[Row]:
    loops = compile_inner_loops()
    shares = [100 * loop.count("vfmadd") / loop.count("\n") for loop in loops]
    spills = sum(len(re.findall(r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d", loop)) for loop in loops)
    work = f"{name}: multiply-adds among the instructions of the widest microkernel"
    rows = [Row(work, shares[0], "%", note=f"{spills} vector spills in all {len(loops)} microkernels")]
    for batch_size in (1, 32):
        products, direct_products, weights = count_resnet_work(batch_size)
        work = f"{name}: multiplications per image in frozen ResNet-18's 3×3 layers, batch {batch_size}"
        note = f"{4 * weights / 1e6:.0f} MB of weights"
        rows.append(Row(work, products / 1e6, "M", "direct", direct_products / 1e6, note))
    return rows


def compile_inner_loops() -> list[str]:
    """The assembly code of each microkernel's loop, the widest first."""
    dispatcher, floats = (
        inspect.getclosurevars(matmul._run_gemm).nonlocals["compiled"],
        np.ones(1, np.float32),
    )
    arguments = 0, tuple(matmul._plan_matmul(1, 1, 1, False)), *[floats] * 5, 0.0, False
    dispatcher.compile(tuple(map(numba.typeof, arguments)))
    [assembly] = dispatcher.inspect_asm().values()
    blocks = re.findall(r"\n(\.LBB\w+):((?:\n\t[^j].*)+\n\tj\w+\t\1)\b", re.sub(r"\n\t#.*", "", assembly))
    loops = [code for _, code in blocks if "vfmadd" in code]
    assert len(loops) == len(MICROKERNEL_ROWS)
    return loops


def count_resnet_work(batch_size: int) -> np.ndarray:
    """The multiplications per image of the selected and of the direct algorithms, and the weights read."""
    totals = np.zeros(3)
    for side, channels, filters, stride, count in RESNET_LAYERS:
        x_shape, weight_shape = (batch_size, side, side, channels), (3, 3, channels, filters)
        geometry = direct.compute_geometry(x_shape, weight_shape, (stride, stride), (1, 1))
        products = direct_products = 9 * geometry.y[1] ** 2
        weights = 9
        if tile := selection.select_tile(geometry, frozen=True):
            products = math.prod([*(ceil_div(geometry.y[1], size) for size in tile.size), *tile.terms])
            weights = math.prod(tile.filter_terms)
        totals += count * channels * filters * np.array([products, direct_products, weights])
    return totals
