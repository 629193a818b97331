"""Imports follow the dependency order in CONTRIBUTING.md, and load no heavy library before it is needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted(
    path.relative_to(ROOT) for package in ("minicnn", "hogsvm") for path in (ROOT / package).rglob("*.py")
)

# A module may import from its own component, and from components on later levels.
MINICNN_LEVELS = [
    ["__main__"],
    ["cli"],
    ["keypoints"],
    ["__init__"],
    ["training", "diagnostics", "export"],
    ["optim", "annotations", "imagenet", "stage"],
    ["frozen_cache"],
    ["serialization"],
    ["models", "losses", "metrics"],
    ["layers"],
    ["engine", "frames", "drawing", "plots"],
    ["warping", "augmentation", "video"],
    ["kernels"],
    ["boxes", "flipping", "images", "overlaps", "progress"],
    ["checks"],
]
HOGSVM_LEVELS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["faces"],
    ["cnn"],
    ["training", "plots", "wider", "coco_evaluation"],
    ["detector", "evaluation", "datasets"],
    ["sliding_window", "verifier"],
    ["features", "image_pyramid", "svm", "boxes"],
    ["kernels"],
]
LEVELS = [
    [f"{package}.{name}" for name in level]
    for package, levels in [("hogsvm", HOGSVM_LEVELS), ("minicnn", MINICNN_LEVELS)]
    for level in levels
]
LEVEL_INDICES = {component: index for index, level in enumerate(LEVELS) for component in level}


def get_component(module):
    """The subpackage or top-level module that holds `module`."""
    return ".".join([*module.split("."), "__init__"][:2])


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return (path / "__init__.py").is_file() or path.with_suffix(".py").is_file()


def iter_imports(node, package):
    """The modules that `node` imports at run time, including lazily and inside functions."""
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if is_module(name := f"{origin}.{alias.name}") else origin
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            for child in node.orelse:
                yield from iter_imports(child, package)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from iter_imports(child, package)


def find_forbidden_imports(source, path):
    component = get_component(".".join(path.with_suffix("").parts))
    assert component in LEVEL_INDICES, f"Add {component} to a level in {Path(__file__).name}."
    return [
        module
        for module in iter_imports(ast.parse(source), ".".join(path.parent.parts))
        if (imported := get_component(module)) != component
        and LEVEL_INDICES.get(imported, len(LEVELS)) <= LEVEL_INDICES[component]
    ]


@pytest.mark.parametrize("path", SOURCES, ids=Path.as_posix)
def test_imports_follow_the_dependency_order(path):
    assert find_forbidden_imports((ROOT / path).read_text(encoding="utf-8"), path) == []


@pytest.mark.parametrize(
    "source",
    [
        "import hogsvm",
        "from minicnn import layers",
        "from minicnn import Layer",
        "from ..layers import Layer",
        "lazy from minicnn.layers.base import Layer",
        "def function():\n    import minicnn.training",
    ],
)
def test_each_form_of_forbidden_import_is_detected(source):
    assert len(find_forbidden_imports(source, Path("minicnn/engine/example.py"))) == 1


@pytest.mark.slow
def test_importing_loads_no_plotting_progress_or_peer_library():
    code = "import sys, hogsvm, hogsvm.plots; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert {"matplotlib", "tqdm", "pooch", "sklearn", "torch", "cv2"} & set(loaded) == set()
