"""The pictures that tests show to models. They are drawn with integers alone, so every machine gets the same pixels."""

import io

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 20, 20), "blue": (20, 40, 220), "green": (20, 160, 40)}


def pattern(width, height, seed=0):
    """Slopes and checks, in which no two patches are alike and no flip or turn goes unseen."""
    y, x = np.mgrid[:height, :width]
    red = 255 * x // width + 90 * ((x // 7 + y // 11 + seed) % 2)
    green = 255 * y // height + (x * y + 37 * seed) // 23
    blue = ((x - width // 3) ** 2 + (y - height // 4) ** 2) // (9 + seed)
    return Image.fromarray((np.stack([red, green, blue], axis=-1) % 256).astype(np.uint8))


def shape(colour, name, width, height):
    """A circle or a square, in the middle of a white picture."""
    y, x = np.mgrid[:height, :width]
    across, down, radius = abs(x - width // 2), abs(y - height // 2), min(width, height) * 2 // 5
    inside = across**2 + down**2 <= radius**2 if name == "circle" else np.maximum(across, down) <= radius
    return Image.fromarray(np.where(inside[..., None], COLOURS[colour], 255).astype(np.uint8))


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()
