"""The choice of vector registers, from what LLVM reports."""

import pytest

from minicnn.kernels.runtime import cpu


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("arm64-apple-darwin24.5.0", "", (4, 32)),
        ("aarch64-unknown-linux-gnu", "+fp-armv8,+neon", (4, 32)),
        ("x86_64-apple-darwin24.5.0", "", (4, 16)),
        ("x86_64-pc-windows-msvc", "+avx,-avx512f,+sse", (8, 16)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx512f,+sse", (16, 32)),
    ],
)
def test_lane_and_register_counts_follow_the_target(monkeypatch, triple, features, expected):
    monkeypatch.delenv("MINICNN_SIMD", raising=False)
    monkeypatch.setattr(cpu.config, "CPU_FEATURES", None)
    monkeypatch.setattr(cpu, "get_process_triple", lambda: triple)
    monkeypatch.setattr(cpu, "get_host_cpu_features", lambda: features)
    assert cpu.REGISTER_FILES[cpu._detect_instruction_set()] == expected


@pytest.mark.parametrize(
    "text, override, expected", [("2048K\n", "", 2048), (None, "", 512), ("2048K\n", "avx", 512)]
)
def test_l2_size_comes_from_the_system_or_the_instruction_set(
    text, override, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(cpu, "L2_SIZE_FILE", tmp_path / "size")
    monkeypatch.setattr(cpu, "INSTRUCTION_SET", "avx")
    monkeypatch.setenv("MINICNN_SIMD", override)
    if text:
        cpu.L2_SIZE_FILE.write_text(text)
    assert cpu._read_l2_size() == expected
