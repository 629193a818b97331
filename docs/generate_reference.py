"""Write docs/reference/api.md from the docstrings: python -m docs.generate_reference"""

import importlib
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minicnn import Layer

PAGE = Path(__file__).parent / "reference" / "api.md"

# The public names of each module. None stands for its `__all__`.
MODULES = {
    "minicnn": None,
    "minicnn.models": "lenet5 unet mobilenet resnet18 nose nose_small face face_wide",
    "minicnn.imagenet": "imagenet_resnet18",
    "minicnn.images": "load_image load_pixels load_reduced_pixels",
    "minicnn.warping": "crop warp to_image to_crop",
    "minicnn.video": "iter_video_frames write_video VideoFrame",
    "minicnn.drawing": "draw",
    "minicnn.plots": "plot_curves plot_image plot_points plot_filters plot_feature_maps "
    "plot_confusion_matrix",
    "minicnn.annotations": None,
    "minicnn.keypoints": None,
    "hogsvm": None,
    "hogsvm.datasets": "load_caltech_faces load_extra_faces face_free_scenes more_face_free_scenes "
    "load_cmu_mit read_box_list",
    "hogsvm.wider": "load_wider load_subset_masks evaluate_wider",
    "hogsvm.plots": "plot_hog plot_boxes plot_precision_recall plot_recall",
}

# Members of public classes that exist for other modules of the packages, and not for users.
INTERNAL_MEMBERS = {
    "Augment": "sample_parameters compute_flip_mask compute_matrices compute_colour_factors compute_margin "
    "apply_photometric",
    "Buffer": "get_torch_view convert compute_checksum",
    "CNNDetector": "shift_scores",
    "History": "get_curves pack unpack",
    "LabelledImage": "get_classes select_boxes",
    "Layer": "start_training_step get_layer_names",
    "Optimizer": "get_settings",
    "Samples": "group_rows_by_image",
    "Verifier": "verify pack unpack",
}

# Constants cannot have docstrings.
CONSTANTS = {
    "FACE_PARTS": 'The indices of each facial part, for 58 and 68 points: `FACE_PARTS[68]["mouth"]`.',
    "IMM_NOSE_TIP": "The index of the nose tip among IMM's 58 points.",
}

INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python -m docs.generate_reference`. Edit those, not this page. -->

The public names, by module. `help(name)` adds shapes, exceptions, derivations and examples.

| Term | Meaning |
|---|---|
| image | A path, a file's `bytes`, a binary file object, a Pillow image, or an array `(H, W[, C])`. |
| pixels | Grey or RGB values, as uint8, uint16, or floats from 0 to 1. |
| box | `x0, y0, x1, y1` in pixels, from 0, with `x1` and `y1` exclusive. |
| point | `x, y`, with integers at pixel centres. NaN means unknown. |
| size, window | `(height, width)`. |"""

MAX_DEFAULT_LENGTH = 24


def iter_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the module's public names with their objects, in alphabetical order."""
    module, names = importlib.import_module(module_name), MODULES[module_name]
    for name in sorted(names.split() if names else module.__all__, key=str.casefold):
        yield name, getattr(module, name)


def iter_public_members(class_name: str, cls: Any) -> Iterator[tuple[str, Any]]:
    """Yield the methods and properties that a class adds. A layer only implements those of `Layer`."""
    if not inspect.isclass(cls) or (issubclass(cls, Layer) and cls is not Layer):
        return
    for name, member in vars(cls).items():
        is_internal = name.startswith("_") or name in INTERNAL_MEMBERS.get(class_name, "").split()
        is_override = any(hasattr(base, name) for base in cls.__bases__)
        # A property without a docstring is described under its class's "Attributes".
        is_listed = bool(member.__doc__) if isinstance(member, property) else inspect.isroutine(member)
        if is_listed and not is_internal and not is_override:
            yield f"{class_name}.{name}", getattr(cls, name)


def parse_sections(documented: Any) -> dict[str, str]:
    """Return the dedented text under each heading of a docstring, such as "Args"."""
    sections = re.findall(r"^(\w+):\n((?: +.*\n|\n)+)", f"{inspect.getdoc(documented)}\n", re.MULTILINE)
    return {heading: textwrap.dedent(text).strip() for heading, text in sections}


def parse_entries(section: str) -> dict[str, str]:
    """Return the `name: description` entries of a section. Indented lines continue an entry."""
    return dict(re.findall(r"^([*\w, ]+): (.*)", re.sub(r"\n +", " ", section), re.MULTILINE))


def get_parameters(documented: Any) -> list[inspect.Parameter] | None:
    """Return the parameters without `self`, or None for what users do not call, such as a result type."""
    if inspect.isclass(documented):
        sections = parse_sections(documented)
        if "Attributes" in sections and "Args" not in sections:
            return None
        if inspect.isfunction(documented.__init__):
            documented = documented.__init__  # A layer's __new__ takes any arguments, and would hide these.
        elif not issubclass(documented, tuple):
            return None
    elif not callable(documented):
        return None
    parameters = inspect.signature(documented, annotation_format=Format.STRING).parameters
    return [parameter for name, parameter in parameters.items() if name != "self"]


class Verbatim(str):
    """Text that `inspect.Signature` prints without quotes."""

    __repr__ = str.__str__


def format_signature(parameters: list[inspect.Parameter]) -> str:
    """Return the signature without annotations, and with `…` for a long default."""
    shortened = []
    for parameter in parameters:
        if parameter.default is not parameter.empty:
            default = getattr(parameter.default, "__name__", repr(parameter.default).replace("'", '"'))
            is_short = len(default) <= MAX_DEFAULT_LENGTH and not default.startswith("<")
            parameter = parameter.replace(default=Verbatim(default if is_short else "…"))
        shortened.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(shortened))


def format_text(text: str) -> str:
    """Join the lines, and escape Markdown's special characters outside code spans."""
    return re.sub(r"(`[^`]*`)|[*<\[]", lambda match: match[1] or f"\\{match[0]}", " ".join(text.split()))


def format_summary(documented: Any) -> str:
    return format_text((inspect.getdoc(documented) or "").partition("\n\n")[0])


def iter_entry_paragraphs(name: str, documented: Any) -> Iterator[str]:
    """Yield the signature, the summary, the arguments, the attributes and the result."""
    if (parameters := get_parameters(documented)) is not None:
        yield f"`{name}{format_signature(parameters)}`"
    yield format_summary(documented)
    sections = parse_sections(documented)
    for heading in ("Args", "Attributes"):
        if entries := parse_entries(sections.get(heading, "")):
            if heading == "Attributes":
                yield f"{heading}:"
            yield "\n".join(f"- `{key}`: {format_text(text)}" for key, text in entries.items())
    for heading in ("Returns", "Yields"):
        if heading in sections:
            yield f"{heading}: {format_text(sections[heading])}"


def iter_page_paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    yield " · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    first_modules: dict[int, str] = {}  # By object identity, since two modules may export one object.
    for module_name in MODULES:
        yield f"## `{module_name}`"
        yield format_summary(importlib.import_module(module_name))
        for name, documented in iter_public_objects(module_name):
            yield f"### `{name}`"
            first_module = first_modules.setdefault(id(documented), module_name)
            if name in CONSTANTS:
                yield CONSTANTS[name]
            elif inspect.ismodule(documented):
                yield f"The module [`{documented.__name__}`](#{documented.__name__.replace('.', '')})."
            elif first_module != module_name:
                yield f"The same as [`{first_module}.{name}`](#{name.lower()})."
            else:
                yield from iter_entry_paragraphs(name, documented)
                for member_name, member in iter_public_members(name, documented):
                    yield f"#### `{member_name}`"
                    yield from iter_entry_paragraphs(member_name, member)


def render_page() -> str:
    return "\n\n".join(filter(None, iter_page_paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8", newline="\n")
