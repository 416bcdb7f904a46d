"""Files as phones, scanners and screenshots make them, and files that are no pictures."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from shardctl import ContextLengthError, InvalidRequestError
from shardctl.broker.pictures import decoder_process, reader
from shardctl.broker.pictures.decoding import FORMATS
from shardctl.shared.net import child_processes
from tests.broker.pictures.reading import PICTURE, open_reader, prepare, says
from tests.drawings import file_of, pattern, shape
from tests.pictures import picture_case

# Of a size that the tiny Qwen3.5 does not change.
PATTERN = pattern(56, 40)
GREY = PATTERN.convert("L")
CIRCLE = shape("red", "circle", 56, 40)
IS_WHITE = (np.asarray(CIRCLE) == 255).all(axis=-1)
ORIENTATION = 0x0112


def tiles_of(*files):
    model = open_reader(picture_case("qwen3_5").folder)
    return prepare(model, [says("user", *[PICTURE] * len(files))], files).tiles


def difference(file, expected):
    [placed] = tiles_of(file)
    pixels = np.frombuffer(placed.tile.pixels, np.uint8).reshape(placed.tile.height, placed.tile.width, 3)
    return np.abs(pixels.astype(int) - np.asarray(expected.convert("RGB")))


def exif_with(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def on_black(mode):
    """The circle, with transparent black for white."""
    return Image.fromarray(np.where(IS_WHITE[..., None], 0, np.asarray(CIRCLE.convert("RGBA")))).convert(mode)


def in_16_bits(byte_order):
    return Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(f"{byte_order}u2"))


def with_palette():
    picture = Image.fromarray(IS_WHITE.astype(np.uint8))
    picture.putpalette([220, 20, 20, 0, 0, 0])
    return picture


def png_that_claims(width, height):
    """Its header is sound, and its pixels are missing."""
    file = file_of(PATTERN)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:100]


EXACT = {
    **{format: (file_of(PATTERN, format, lossless=True), PATTERN) for format in ("PNG", "WebP", "BMP", "TIFF")},
    "grey": (file_of(GREY), GREY),
    "one bit": (file_of(GREY.convert("1")), GREY.convert("1")),
    "16 bits": (file_of(in_16_bits("<")), GREY),
    "16 bits, big-endian": (file_of(in_16_bits(">"), "TIFF"), GREY),
    "16 bits, with a transparent value": (
        file_of(in_16_bits("<"), transparency=100 * 257),
        GREY.point(lambda value: 255 if value == 100 else value),
    ),
    "CMYK": (file_of(PATTERN.convert("CMYK"), "TIFF"), PATTERN),
    "alpha": (file_of(on_black("RGBA")), CIRCLE),
    "alpha in WebP": (file_of(on_black("RGBA"), "WebP", lossless=True), CIRCLE),
    "grey with alpha": (file_of(on_black("LA")), CIRCLE.convert("L")),
    "a transparent colour": (file_of(on_black("RGB"), transparency=(0, 0, 0)), CIRCLE),
    "half transparent": (file_of(Image.new("RGBA", (56, 40), (0, 0, 0, 51))), Image.new("L", (56, 40), 204)),
    "palette": (file_of(with_palette(), transparency=1), CIRCLE),
    "GIF": (file_of(with_palette(), "GIF", transparency=1), CIRCLE),
    **{
        f"animated {format}": (file_of(CIRCLE, format, save_all=True, append_images=[PATTERN], lossless=True), CIRCLE)
        for format in ("GIF", "WebP", "PNG")
    },
    "damaged EXIF": (file_of(PATTERN, exif=b"Exif\0\0XX\0*nonsense"), PATTERN),
    "bytes after the end": (file_of(PATTERN) + b"a video", PATTERN),
}
FINE = {"quality": 100, "subsampling": 0}
LOSSY = {
    "JPEG": file_of(PATTERN, "JPEG", **FINE),
    "progressive": file_of(PATTERN, "JPEG", progressive=True, **FINE),
    "CMYK": file_of(PATTERN.convert("CMYK"), "JPEG", **FINE),
    "with a depth map": file_of(PATTERN, "MPO", save_all=True, append_images=[CIRCLE], **FINE),
    "AVIF": file_of(PATTERN, "AVIF", quality=100, subsampling="4:4:4"),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_file_gives_the_pixels_that_a_viewer_shows(name):
    assert difference(*EXACT[name]).max() == 0


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_file_gives_nearly_those_pixels(name):
    assert difference(LOSSY[name], PATTERN).mean() < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WebP", "TIFF"])
def test_a_photo_is_turned_upright(format):
    upright = np.asarray(PATTERN)
    stored = {
        2: upright[:, ::-1], 3: upright[::-1, ::-1], 4: upright[::-1], 5: upright.swapaxes(0, 1),
        6: np.rot90(upright), 7: upright.swapaxes(0, 1)[::-1, ::-1], 8: np.rot90(upright, -1),
    }  # fmt: skip
    options = FINE if format == "JPEG" else {"lossless": True}
    for orientation, pixels in stored.items():
        file = file_of(Image.fromarray(pixels), format, exif=exif_with(orientation), **options)
        assert difference(file, PATTERN).mean() < 1


def test_tiles_share_a_digest_only_if_they_have_the_same_size_and_pixels():
    wide, tall = Image.new("RGB", (56, 40)), Image.new("RGB", (40, 56))
    files = [file_of(PATTERN), file_of(PATTERN, "BMP"), *map(file_of, (ImageOps.mirror(PATTERN), wide, tall))]
    png, bmp, *others = (placed.digest for placed in tiles_of(*files))
    assert png == bmp
    assert len({png, *others}) == 4


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_off_file_is_refused(format):
    file = file_of(PATTERN, format)
    for length in (10, len(file) // 2, len(file) * 9 // 10):
        with pytest.raises(InvalidRequestError, match=r"^Picture 2 .*cut off"):
            tiles_of(file, file[:length])


BAD = {
    "is empty": b"",
    "is of an unknown kind.*Send a JPEG, PNG": b"Dear Sir",
    "is of an unknown kind": file_of(PATTERN, "EPS"),  # Pillow would start Ghostscript
    "is a URL": b"https://example.com/cat.png",
    "is in HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "is in SVG": b'<?xml version="1.0"?>\n<svg></svg>',
    "is a PDF": b"%PDF-1.7\n",
    "has signed or 32-bit pixels": file_of(GREY.convert("F"), "TIFF"),
    "has 9,000 x 9,000 pixels, and the limit is 80,000,000": png_that_claims(9000, 9000),
    "has 100,000 x 100,000 pixels": png_that_claims(100_000, 100_000),
    "is cut off": png_that_claims(8160, 6144),  # a photo of 50 megapixels is within the limit
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(InvalidRequestError, match=f"^Picture 1 {cause}"):
        tiles_of(BAD[cause])


def test_limits_are_checked_before_any_picture_is_decoded():
    cut_off = png_that_claims(800, 500)
    with pytest.raises(InvalidRequestError, match="Picture 2 has 9,000 x 9,000"):
        tiles_of(cut_off, png_that_claims(9000, 9000))
    with pytest.raises(ContextLengthError, match="pictures take 520 tokens, and the context holds 512"):
        tiles_of(*[cut_off] * 13)
    with pytest.raises(InvalidRequestError, match="33 pictures"):
        tiles_of(*[cut_off] * 33)


@pytest.mark.parametrize(("limit", "seconds"), [("PICTURE_CPU_SECONDS", 0.001), ("REQUEST_SECONDS", 0)])
def test_a_picture_that_takes_too_long_is_refused_and_the_next_is_served(monkeypatch, limit, seconds):
    with monkeypatch.context() as patch:
        patch.setattr(reader, limit, seconds)
        with pytest.raises(InvalidRequestError, match=f"more than {seconds} s to decode"):
            tiles_of(file_of(Image.new("1", (6000, 6000))))
    assert len(tiles_of(file_of(pattern(30, 30, seed=len(limit))))) == 1


def test_the_latest_pictures_are_not_decoded_again(monkeypatch):
    asked = []
    ask = child_processes._Child.ask
    monkeypatch.setattr(child_processes._Child, "ask", lambda *arguments: asked.append(1) or ask(*arguments))
    decoders = child_processes.ChildPool(decoder_process.__name__, cache_bytes=16_000)  # for two pictures
    monkeypatch.setattr(reader, "_DECODERS", decoders)

    def is_decoded(seed):
        asked.clear()
        tiles_of(file_of(pattern(56, 40, seed)))
        return bool(asked)

    assert [is_decoded(seed) for seed in (1, 2, 1, 3, 1, 2)] == [True, True, False, True, False, True]
    decoders.close()
