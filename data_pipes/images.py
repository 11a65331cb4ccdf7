"""Turning any image file into the one form that training reads: an upright RGB JPEG."""

import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from weakshot.data_pipes.jpeg_syntax import is_ordinary_jpeg
from weakshot.data_pipes.sources import UNREADABLE

MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 512 << 20
MAX_JPEG_SIDE = 65_500
DEFAULT_SHORT_SIDE = 256
# Pillow's other readers include some that start programs, such as Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns past its limit and refuses past twice that. Ours, checked below, lies between.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


class BadImage(ValueError):
    """A file that cannot be used. The message is the reason."""


class Jpeg(NamedTuple):
    data: bytes
    width: int
    height: int


def read_image(path: Path, *, short_side: int, quality: int) -> Jpeg:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadImage(f"larger than {MAX_FILE_BYTES >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise BadImage(f"{UNREADABLE}: {error.strerror}") from error
    return normalise(data, short_side=short_side, quality=quality)


def normalise(data: bytes, *, short_side: int, quality: int) -> Jpeg:
    """Decode every pixel, and re-encode unless the bytes are already right. 0 caps no side."""
    if not data:
        raise BadImage("empty file")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = _capped(image.size, short_side)
            if _is_ready(image, data) and size == image.size:
                image.load()
                return Jpeg(data, *size)
            # A JPEG can be decoded at 1/2, 1/4 or 1/8 scale, for a fraction of the work.
            image.draft(None, size)
            return encode(image, short_side=short_side, quality=quality)
    except UnidentifiedImageError as error:
        raise BadImage("not an image, or in an unsupported format") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"more than {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # Pillow's readers raise many types on damaged files.
        raise BadImage(f"damaged image: {error}") from error


def encode(image: Image.Image, *, short_side: int, quality: int) -> Jpeg:
    """Store a decoded image as a viewer shows it on white."""
    image.load()  # A TIFF turns itself upright as it loads, and drops the tag.
    # Not ImageOps.exif_transpose, which rewrites the EXIF data and fails on any mistyped tag.
    turn, rgb = _turn(image), _on_white(image)
    rgb = rgb if turn is None else rgb.transpose(turn)
    rgb = rgb.resize(_capped(rgb.size, short_side), Image.Resampling.BICUBIC, reducing_gap=3)
    buffer = io.BytesIO()
    # Halving the colour resolution of an image that is already small would be visible.
    rgb.save(buffer, "JPEG", quality=quality, subsampling=0 if min(rgb.size) < 128 else 2)
    return Jpeg(buffer.getvalue(), *rgb.size)


def _is_ready(image: Image.Image, data: bytes) -> bool:
    return (
        image.format == "JPEG"
        and image.mode == "RGB"
        and _turn(image) is None
        and is_ordinary_jpeg(data)
    )


def _turn(image: Image.Image) -> Image.Transpose | None:
    return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _capped(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    scale = min(1, (short_side or MAX_JPEG_SIDE) / min(size), MAX_JPEG_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip.
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
