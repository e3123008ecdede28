"""Decodes one image, upright and at its full depth.

Pillow keeps only the high byte of colour in 16 bits. Told that the bytes lie in the other order, it keeps the low one,
so such a file is decoded twice.
"""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps, UnidentifiedImageError

from hpcpar.config.errors import InputError

Pixels = npt.NDArray[Any]

WHITE = 65535  # in 16 bits

_BITS, _PHOTOMETRIC, _PLANES, _SAMPLE_FORMAT = 258, 262, 284, 339  # tags of TIFF
_OTHER_ORDER = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}


def decode(file: Path) -> Pixels:
    """One channel or three x height x width. Unsigned 8-bit and 16-bit pixels keep their type; others are float32."""
    with _opened(file) as image:
        if image.mode.startswith(("I", "F")):
            return _deep_grey(image)[None]
        if (deep := _deep_colour(file, image)) is not None:
            return deep.transpose(2, 0, 1)
        if image.mode in ("P", "PA"):
            image = _upright(image).convert("RGBA")  # straight to RGB, Pillow warns of the transparency
        pixels = np.asarray(_upright(image).convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        return np.atleast_3d(pixels).transpose(2, 0, 1)


def read_header(file: Path) -> list[int]:
    """The lengths of the two sides, the shorter first: which is the height may be stored behind the pixels."""
    with _opened(file) as image:
        return sorted(image.size)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    Image.MAX_IMAGE_PIXELS = None  # very large images are what hpcpar is for
    try:
        with Image.open(file) as image:
            _require_one_page(image)
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, KeyError, struct.error) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is not in a format that Pillow reads" if unknown else getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {file}: {cause}. Mend it or remove it.", "data.root") from None


def _require_one_page(image: Any) -> None:
    """Smaller pages are previews, or the levels of a pyramid."""
    if image.format == "TIFF" and image.is_animated:
        first = image.size
        image.seek(1)
        if image.size[0] * image.size[1] >= first[0] * first[1]:
            raise InputError(
                f"{image.filename} is a stack of {image.n_frames} pages, not one image. "
                "Store each page as a file, or read it with a dataset of your own.",
                "data.root",
            )
        image.seek(0)


def _upright(image: Any) -> Any:
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF data leaves the pixels intact
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_grey(image: Any) -> Pixels:
    tags = dict(getattr(image, "tag_v2", {}))
    if image.tile and image.tile[0][0] == "libtiff":  # it gives native numbers, which Pillow would swap once more
        _change_layout(image, lambda layout: re.sub(r"B([FS])$", r"N\1", layout))
    grey, bits = np.asarray(_upright(image)), tags.get(_BITS, (16,))[0]
    unsigned = image.mode != "F" and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1
    if unsigned and bits <= 16:
        grey = _widened(grey, 2**bits - 1)
        return WHITE - grey if tags.get(_PHOTOMETRIC) == 0 else grey
    grey = (grey.view(np.uint32) if unsigned else grey).astype(np.float32)
    if not np.isfinite(grey).all():
        raise ValueError("some pixels are not finite")
    return grey


def _deep_colour(file: Path, image: Any) -> Pixels | None:
    """Height x width x channels, if there are more than 8 bits in each."""
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return None
    decoder, _, offset, arguments = image.tile[0]
    layout = arguments if isinstance(arguments, str) else arguments[0]
    if decoder == "ppm" and arguments[1] > 255:
        pixels = np.fromfile(file, ">u2", 3 * image.width * image.height, offset=offset)
        return _widened(pixels.reshape(image.height, image.width, 3), arguments[1])
    if layout == "LA;16B":  # its four bytes pass for a pixel of RGBA
        _change_layout(image, lambda _: "RGBA")
        parts = np.asarray(_upright(image))
        return _joined(parts[..., :1], parts[..., 1:2])
    tags = getattr(image, "tag_v2", {})
    if ";16" not in layout and tags.get(_BITS, (8,))[0] != 16:
        return None
    in_planes = tags.get(_PLANES) == 2
    if layout.startswith("RGBa") or (in_planes and (decoder != "raw" or image.mode == "CMYK")):
        raise ValueError("its 16-bit colours are premultiplied or in compressed planes, not stored pixel by pixel")
    order = ("B" if tags.prefix == b"MM" else "L") if in_planes else layout[-1]  # type: ignore[union-attr]
    _change_layout(image, lambda layout: f"{layout.partition(';')[0]};16{order}")
    with Image.open(file) as again:
        _change_layout(again, lambda layout: f"{layout.partition(';')[0]};16{_OTHER_ORDER[order]}")
        pixels = _joined(np.asarray(_upright(image)), np.asarray(_upright(again)))
    if image.mode == "CMYK":
        return ((WHITE - pixels[..., :3]) * (1 - pixels[..., 3:] / WHITE)).round().astype(np.uint16)
    return pixels[..., :3]


def _change_layout(image: Any, change: Callable[[str], str]) -> None:
    """Pillow calls the layout of a pixel's bytes in the file its raw mode."""
    for number, tile in enumerate(image.tile):
        arguments = change(tile[3]) if isinstance(tile[3], str) else (change(tile[3][0]), *tile[3][1:])
        image.tile[number] = getattr(tile, "_make", tuple)((*tile[:3], arguments))  # plain tuples before Pillow 11


def _joined(high: Pixels, low: Pixels) -> Pixels:
    return high.astype(np.uint16) << 8 | low


def _widened(pixels: Pixels, white: int) -> Pixels:
    return (pixels if white == WHITE else (pixels * (WHITE / white)).round()).astype(np.uint16)
