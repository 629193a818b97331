"""The key of the kernels' disk cache, and its recovery from corrupt files."""

import ast
import importlib
import shutil
import sys

import pytest
from numba import config

from minicnn.kernels.runtime import cache
from minicnn.kernels.runtime.jit import kernel
from tests.support.processes import PACKAGE_PARENT, get_python_output

SOURCES = {
    "__init__.py": "",
    "constants.py": "OFFSET = 1\n",
    "unrelated.py": "VALUE = 1\n",
    "kernels/__init__.py": "",
    "kernels/nested/__init__.py": "",
    "kernels/nested/helpers.py": """
from minicnn.kernels.runtime.jit import inline_kernel
from sample.constants import OFFSET
@inline_kernel
def add_offset(x): return x + OFFSET
""",
    "kernels/main.py": """
from minicnn.kernels.runtime.jit import inline_kernel, kernel
from sample.kernels.nested.helpers import add_offset
@inline_kernel
def double(x): return 2 * x
def make_kernel(factor): return kernel(lambda x: factor * add_offset(x))
""",
    "kernels/lambdas.py": """
from minicnn.kernels.runtime.jit import kernel
first, second = kernel(lambda x: x + 1.5), kernel(lambda x: x + 2.5)
""",
}


def unload_sample_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    for function in (cache.hash_module_sources, cache._read_module, cache._find_source):
        function.cache_clear()
    importlib.invalidate_caches()


def reimport_module(name):
    """Import a module of the sample package as a new process would."""
    unload_sample_package()
    return importlib.import_module(f"sample.{name}")


def call_kernel(compiled):
    """The result for 10, and whether it came from the cache."""
    result = compiled(10)
    return result, "cached" if compiled.stats.cache_hits else "compiled"


def run_main_kernel(factor=1):
    return call_kernel(reimport_module("kernels.main").make_kernel(factor))


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (path := tmp_path / "sample" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Bytecode misses edits within one second.
    monkeypatch.setattr(config, "CACHE_DIR", "")
    yield tmp_path / "sample"
    unload_sample_package()


@pytest.mark.slow
def test_only_an_edit_in_a_dependency_recompiles(package):
    assert run_main_kernel() == (11, "compiled")
    (package / "unrelated.py").write_text("VALUE = 2\n")
    assert run_main_kernel() == (11, "cached")
    (package / "constants.py").write_text("OFFSET = 2\n")
    assert run_main_kernel() == (12, "compiled")
    (package / "kernels/nested/helpers.py").write_text(SOURCES["kernels/nested/helpers.py"].replace("+", "-"))
    assert run_main_kernel() == (8, "compiled")


@pytest.mark.slow
def test_edit_during_a_run_does_not_cache_old_code_under_the_new_key(package):
    module = reimport_module("kernels.main")
    (package / "constants.py").write_text("OFFSET = 2\n")
    assert call_kernel(module.make_kernel(1)) == (11, "compiled")
    assert run_main_kernel() == (12, "compiled")


@pytest.mark.slow
def test_closures_and_lambdas_on_one_line_have_separate_entries(package):
    for origin in ("compiled", "cached"):
        assert run_main_kernel(factor=2) == (22, origin)
        assert run_main_kernel(factor=3) == (33, origin)
        module = reimport_module("kernels.lambdas")
        assert call_kernel(module.first) == (11.5, origin)
        assert call_kernel(module.second) == (12.5, origin)


@pytest.mark.slow
def test_cached_kernels_run_without_importing_the_compiler():
    script = "import sys, numpy, hogsvm; hogsvm.find_faces(numpy.zeros((99, 99)));"
    script += "print('numba.np.arraymath' in sys.modules)"
    get_python_output("-c", script)
    assert get_python_output("-c", script).strip() == "False"


def test_closure_over_a_non_integer_is_rejected():
    scale = [2]
    with pytest.raises(TypeError, match=r"closes over \{'scale': \[2\]\}"):
        kernel(lambda x: x * scale[0])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_file_is_replaced(package, suffix, kept_fraction):
    run_main_kernel()
    [path] = package.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    assert run_main_kernel() == (11, "compiled")
    assert run_main_kernel() == (11, "cached")


@pytest.mark.slow
def test_cache_directory_that_becomes_unwritable_is_ignored(package):
    compiled = reimport_module("kernels.main").make_kernel(1)
    shutil.rmtree(directory := package / "kernels/__pycache__")
    directory.touch()
    assert call_kernel(compiled) == (11, "compiled")


@pytest.mark.parametrize(
    "statement",
    [
        "import sample.constants",
        "import os, sample.constants as constants",
        "from sample import constants",
        "from sample.constants import *",
        "lazy from sample.constants import OFFSET",
        "from sample import (\n    unrelated,  # (a comment)\n    constants as renamed,\n)",
        "from ..constants import OFFSET",
        "from .. import constants",
        "from .nested import helpers",
        "def load():\n    from sample import constants",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_every_form_of_import_is_a_dependency(package, statement, newline):
    (package / "kernels/importer.py").write_text(statement + "\n", newline=newline)
    before = cache.hash_module_sources(reimport_module("kernels.importer").__name__)
    (package / "constants.py").write_text("OFFSET = 2\n")
    assert cache.hash_module_sources(reimport_module("kernels.importer").__name__) != before


@pytest.mark.slow
@pytest.mark.parametrize("package_name", ["minicnn", "hogsvm"])
def test_import_pattern_finds_what_the_parser_finds(package_name):
    paths = list((PACKAGE_PARENT / package_name).rglob("*.py"))
    assert paths
    for path in paths:
        source = path.read_text("utf-8")
        nodes = [
            node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        normalized = "\n".join(map(ast.unparse, nodes))
        package = ".".join(path.relative_to(PACKAGE_PARENT).parent.parts)
        found, expected = (
            set(cache._find_imports(text, package, {"minicnn"})) for text in (source, normalized)
        )
        assert found >= expected, path
