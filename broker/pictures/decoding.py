"""Turns the file of a picture into what a viewer shows. It runs native code, so only a child process calls it."""

import io
import re
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from shardctl.shared.errors import InvalidRequestError

MAX_PIXELS = 80_000_000  # the photos of most phones have 12, 50 or 64 million
FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")

_ADVICE = f"Send a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file."
# What people send by mistake, by how it begins.
_OTHER_FILES = {
    rb"\Z": "is empty",
    rb"(https?|file)://": "is a URL, and none is fetched",
    rb"....ftyp(hei[cx]|mif1)": "is in HEIC, which is not supported",
    rb"%PDF": "is a PDF document",
    rb"(<\?xml.{,400})?<svg": "is in SVG, which is not supported",
}


def open_picture(file: bytes) -> Image.Image:
    """Read the header alone. An error's message goes on from the name of the picture."""
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
    except UnidentifiedImageError:
        causes = (cause for start, cause in _OTHER_FILES.items() if re.match(start, file, re.DOTALL))
        raise InvalidRequestError(f"{next(causes, 'is of an unknown kind, or is cut off')}. {_ADVICE}") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise InvalidRequestError(
            f"has {picture.width:,} x {picture.height:,} pixels, and the limit is {MAX_PIXELS:,} in all. Scale it down."
        )
    if picture.mode in ("I", "F"):
        raise InvalidRequestError("has signed or 32-bit pixels, which have no set range. Save it with 8 or 16 bits.")
    return picture


def as_shown(picture: Image.Image) -> Image.Image:
    """Decode its first frame: upright, on white, and with a byte each for red, green and blue."""
    picture.load()
    with suppress(Exception):  # a viewer shows a picture whose EXIF data is damaged
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):
        picture = _in_8_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn all but the darkest 256 values white."""
    table = [round(value / 257) for value in range(1 << 16)]
    if "transparency" in grey.info:
        table[grey.info.pop("transparency")] = 255
    return grey.convert("I").point(table, "L")
