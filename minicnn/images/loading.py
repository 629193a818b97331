"""Loading an image as pixels, from a path, a file's bytes, a binary file object, a Pillow image or an array.

An array is (H, W), (H, W, 1), (H, W, 3) or (H, W, 4), with colour as RGB. Its dtype determines its range:
0..255 for uint8, 0..65535 for uint16, and 0..1 for floats. Alpha is composited on white, and an EXIF
orientation is applied. An image gives the same pixels in each of these forms.
"""

import itertools
import os
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from minicnn.checks import as_bounded_float
from minicnn.images.decoding import MAX_PIXELS as MAX_PIXELS
from minicnn.images.decoding import (
    EncodedImage,
    check_pixel_count,
    decode_frame,
    has_several_frames,
    open_image,
    read_grey_samples,
)
from minicnn.images.orientation import Orientation, get_orientation

ImageLike = EncodedImage | Image.Image | np.ndarray
Mode = Literal["grey", "rgb"]

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as Pillow weighs red, green and blue.
MID_GREY = 0.5  # Subtracted from every pixel of a crop, so that a network's inputs are centred on zero.
IMAGE_SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
_PILLOW_MODES = {"grey": "L", "rgb": "RGB"}
_BAND_PIXELS = 2**18


class ReducedImage(NamedTuple):
    """Upright pixels at `scale`. A box edge at (x, y) in them is at (x, y) / scale + offset in the image."""

    pixels: np.ndarray
    scale: float
    offset: tuple[float, float]
    size: tuple[int, int]  # The upright image's (height, width) at scale 1.


def load_image(image: ImageLike, mode: Mode = "grey") -> np.ndarray:
    """Load an image as upright float32 pixels from 0 to 1.

    Args:
        image: A path, a file's bytes, a binary file object, a Pillow image, or an array (H, W) or (H, W, C)
            of uint8, uint16, or floats from 0 to 1. Colour is RGB, and alpha is composited on white.
        mode: "grey" or "rgb".

    Returns:
        A new array: (H, W) for "grey", and (H, W, 3) for "rgb".

    Raises:
        OSError: If the file is missing, corrupt or not an image.
        TypeError: If `image` has another type.
        ValueError: If `mode` or an array's shape, dtype or range is invalid, or it exceeds 500 megapixels.

    Example:
        >>> load_image(np.array([[0, 255]], np.uint8)).tolist()
        [[0.0, 1.0]]
    """
    return to_float(load_pixels(image, mode))


def load_pixels(image: ImageLike, mode: Mode = "grey") -> np.ndarray:
    """Load an image like `load_image`, but as uint8 if that is lossless, in a quarter of the memory.

    Args:
        image: A path, a file's bytes, a binary file object, a Pillow image, or an array (H, W) or (H, W, C)
            of uint8, uint16, or floats from 0 to 1. Colour is RGB, and alpha is composited on white.
        mode: "grey" or "rgb".

    Returns:
        uint8 from 0 to 255, or float32 from 0 to 1: (H, W) for "grey", and (H, W, 3) for "rgb". The array is
        C-contiguous and writable, and may share memory with `image`.

    Raises:
        OSError: If the file is missing, corrupt or not an image.
        TypeError: If `image` has another type.
        ValueError: If `mode` or an array's shape, dtype or range is invalid, or it exceeds 500 megapixels.

    Example:
        >>> load_pixels(np.array([[0.0, 1.0]]))
        array([[  0, 255]], dtype=uint8)
    """
    if mode not in _PILLOW_MODES:
        raise ValueError(f"mode is {mode!r}; expected 'grey' or 'rgb'.")
    decoded = decode_image(image)
    pixels = (
        _convert_array(decoded, mode)
        if isinstance(decoded, np.ndarray)
        else _convert_pillow_image(decoded, mode)
    )
    return np.require(pixels, requirements=["C_CONTIGUOUS", "ALIGNED", "WRITEABLE", "ENSUREARRAY"])


def load_reduced_pixels(image: ImageLike, min_scale: float, mode: Mode = "grey") -> ReducedImage:
    """Load an image like `load_pixels`, but decode a JPEG at 1/2, 1/4 or 1/8 scale where that suffices.

    That skips most of the inverse DCT and of the colour conversion. Other formats are loaded at scale 1.

    Args:
        image: Any input that `load_pixels` accepts.
        min_scale: Minimum scale of the result. The smallest available scale that reaches it is used.
        mode: "grey" or "rgb".

    Returns:
        A `ReducedImage` tuple (pixels, scale, offset, size).
    """
    min_scale = as_bounded_float("min_scale", min_scale, 0)
    divisor = next((divisor for divisor in (8, 4, 2) if min_scale * divisor <= 1), 1)
    if divisor == 1 or not isinstance(image, EncodedImage):
        return _as_unreduced_image(load_pixels(image, mode))
    with open_image(image) as file:
        width, height = file.size
        check_pixel_count(height, width)
        reduced_size = max(1, width // divisor), max(1, height // divisor)
        draft = file.draft(None, reduced_size) if file.format in ("JPEG", "MPO") else None
        decoded, orientation = decode_frame(file), get_orientation(file)
    pixels = load_pixels(decoded, mode)
    if draft is None:
        return _as_unreduced_image(pixels)
    scale = draft[1][2] / width
    # The decoder rounds the size up, and a flip moves the partial last pixel to the start of its axis.
    width, height = orientation.transform_size((width, height))
    padding = np.divide(pixels.shape[1::-1], scale) - (width, height)
    x, y = np.where((orientation.flip_x, orientation.flip_y), -padding, 0).tolist()
    return ReducedImage(pixels, scale, (x, y), (height, width))


def _as_unreduced_image(pixels: np.ndarray) -> ReducedImage:
    return ReducedImage(pixels, 1.0, (0.0, 0.0), (pixels.shape[0], pixels.shape[1]))


def decode_image(image: ImageLike) -> Image.Image | np.ndarray:
    """Decode `image` once, for a caller that loads it twice. A decoded image is returned unchanged."""
    if isinstance(image, np.ndarray | Image.Image):
        return image
    if not isinstance(image, EncodedImage):
        received = "None, as a failed read gives" if image is None else f"a {type(image).__name__}"
        raise TypeError(
            f"The image is {received}; expected a path, bytes, a binary file, a Pillow image or an array."
        )
    # Asking the JPEG decoder for grey would be quicker, but saturated colours then come out several
    # levels away from the grey of the same image passed as an array.
    with open_image(image) as file:
        return decode_frame(file)


def iter_frames(path: Path) -> Iterator[tuple[int | None, ImageLike]]:
    """Yield (index, image) for each page or frame of a file. An image is valid until the next is read.

    Args:
        path: The file. If it has only one image, that is yielded undecoded, with the index None.
    """
    source = path.read_bytes() if path.is_fifo() else path  # A pipe can be read only once.
    with open_image(source) as file:
        if not has_several_frames(file):
            yield None, source
            return
        for index in itertools.count():
            try:
                file.seek(index)
            except EOFError:
                return
            yield index, decode_frame(file)


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Round float pixels on the scale 0..1 to uint8. uint8 pixels are returned as they are."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)


def to_float(pixels: np.ndarray) -> np.ndarray:
    """Return uint8, uint16 or float pixels as a new float32 array on the scale 0..1."""
    white_level = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return np.divide(pixels, white_level, dtype=np.float32)


def list_image_files(
    directory: Path,
    on_error: Callable[[OSError], None] | None = None,
    suffixes: Container[str] = IMAGE_SUFFIXES,
) -> list[Path]:
    """List the image files in a directory and its subdirectories, sorted. Hidden files are skipped.

    Args:
        directory: The directory to search.
        on_error: Called with the error for each unreadable directory. None raises the error instead.
        suffixes: Of the files to list, in lower case.

    Raises:
        FileNotFoundError: If the directory has no images.
    """
    files: list[Path] = []
    errors: list[OSError] = []
    for parent, directories, names in os.walk(directory, onerror=errors.append):
        # Hidden entries include thumbnails, the trash, and the "._" files in archives made on a Mac.
        directories[:] = [name for name in directories if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    for error in errors:
        if on_error is None:
            raise error
        on_error(error)
    files = [path for path in files if path.suffix.lower() in suffixes]
    if not files and not errors:
        raise FileNotFoundError(f"{directory} holds no images.")
    return sorted(files)


def check_images_exist(images: Iterable[ImageLike], advice: str = "") -> None:
    """Check that image files exist, before any work on them.

    Args:
        images: Images in any form. Only paths are checked.
        advice: A sentence to add to the error message.

    Raises:
        FileNotFoundError: If any path does not exist. It names all that are missing.
    """
    paths = dict.fromkeys(image for image in images if isinstance(image, str | os.PathLike))
    if missing := [str(path) for path in paths if not Path(path).exists()]:
        summary = f"{len(missing)} of the {len(paths)} image files cannot be found. {advice}".rstrip()
        raise FileNotFoundError(f"{summary} Missing: {', '.join(missing)}")


def read_image_size(image: ImageLike) -> tuple[int, int]:
    """Return the (height, width) of the upright `image`. For a file, only the header is read."""
    if isinstance(image, EncodedImage):
        return read_geometry(image)[0]
    height, width = load_pixels(image).shape
    return height, width


def read_geometry(image: EncodedImage) -> tuple[tuple[int, int], Orientation]:
    """Return the upright (height, width) of the file `image`, and its EXIF orientation."""
    with open_image(image) as file:
        orientation, size = get_orientation(file), (file.height, file.width)
        # Pillow reports a TIFF's upright size, and any other format's stored size.
        return (size if file.format == "TIFF" else orientation.transform_size(size)), orientation


def has_colour(image: ImageLike) -> bool:
    """Return whether `image` has colour channels or a palette. For a file, only the header is read."""
    if isinstance(image, EncodedImage):
        with open_image(image) as file:
            return has_colour(file)
    if isinstance(image, Image.Image):
        return Image.getmodebase(image.mode) != "L"
    return np.shape(image)[2:] not in [(), (1,)]


def _convert_pillow_image(image: Image.Image, mode: Mode) -> np.ndarray:
    _check_shape((image.height, image.width))
    image.load()  # Before the orientation is read, since Pillow applies a TIFF's as it loads.
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits instead of scaling them.
        return _convert_array(read_grey_samples(image), mode)
    orientation = get_orientation(image)

    def read_band(top: int, bottom: int) -> Image.Image:
        band = orientation.crop_upright_rows(image, top, bottom)
        return orientation.transform_image(_convert_mode(band, mode))

    return _join_bands(read_band, *orientation.transform_size((image.height, image.width)), mode)


def _convert_mode(image: Image.Image, mode: Mode) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return image if image.mode == _PILLOW_MODES[mode] else image.convert(_PILLOW_MODES[mode])


def _join_bands(
    read_band: Callable[[int, int], Image.Image], height: int, width: int, mode: Mode
) -> np.ndarray:
    """Fill the result a band of rows at a time. Pillow copies a band several times, but within the cache."""
    pixels = np.empty((height, width, 3) if mode == "rgb" else (height, width), np.uint8)
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        pixels[top : top + rows] = np.asarray(read_band(top, min(top + rows, height)))
    return pixels


def _convert_array(array: np.ndarray, mode: Mode) -> np.ndarray:
    _check_shape(array.shape)
    array = np.asarray(array[:, :, 0] if array.shape[2:] == (1,) else array)
    pixels = array if array.dtype == np.uint8 else _to_narrowest_dtype(array)
    if pixels.ndim == 2:
        return pixels if mode == "grey" else np.stack([pixels] * 3, axis=2)
    if mode == "rgb" and pixels.shape[2] == 3:
        return pixels
    if pixels.dtype == np.uint8:
        height, width, _ = pixels.shape
        return _join_bands(
            lambda top, bottom: _convert_mode(Image.fromarray(pixels[top:bottom]), mode), height, width, mode
        )
    colour = pixels[:, :, :3]
    if pixels.shape[2] == 4:
        alpha = pixels[:, :, 3:].clip(0, 1)
        colour = alpha * colour + (1 - alpha)
    if mode == "rgb":
        return colour
    return colour[:, :, 0] * LUMA[0] + colour[:, :, 1] * LUMA[1] + colour[:, :, 2] * LUMA[2]


def _to_narrowest_dtype(array: np.ndarray) -> np.ndarray:
    """Return uint8 if every value is one of its 256 levels, and float32 otherwise."""
    _check_values(array)
    levels = np.empty(array.shape, np.uint8)
    rows = max(1, 2**16 // array[0].size)  # A band of rows stays in the cache through all the steps.
    for top in range(0, len(array), rows):
        exact = to_float(array[top : top + rows]) * 255
        nearest = np.rint(exact).clip(0, 255)
        if np.abs(exact - nearest).max() > 1e-4:  # A few roundings of float32, and no more.
            return to_float(array)
        levels[top : top + rows] = nearest
    return levels


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[2:] not in [(), (1,), (3,), (4,)]:
        raise ValueError(f"The image has shape {shape}; expected (H, W), (H, W, 1), (H, W, 3) or (H, W, 4).")
    if 0 in shape:
        raise ValueError(f"The image has shape {shape}; expected at least one pixel.")
    check_pixel_count(*shape[:2])


def _check_values(array: np.ndarray) -> None:
    if array.dtype.kind == "f":
        low, high = array.min(), array.max()
        if not (low >= -1 and high <= 2):  # Allows for a filter's overshoot. NaN fails both tests.
            raise ValueError(
                f"The float image holds values from {low:g} to {high:g}; expected finite values in 0..1. "
                "If its range is 0..255, divide it by 255."
            )
    elif array.dtype.kind not in "ub" or array.dtype.itemsize > 2:
        raise ValueError(
            f"The image has dtype {array.dtype}; expected uint8 (0..255), uint16 (0..65535) or float (0..1)."
        )
