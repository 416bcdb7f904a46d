"""The program that measures and decodes pictures, so that a crash of a decoder ends nothing else."""

import hashlib

import msgspec
from msgspec import Struct
from PIL import Image

from shardctl.broker.pictures.decoding import as_shown, open_picture
from shardctl.broker.pictures.families import AnyTiling
from shardctl.broker.pictures.tiling import Size
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.child_processes import serve_parent
from shardctl.shared.protocol.steps import Tile


class DecodeRequest(Struct, frozen=True):
    """A picture to cut into tiles or, without a tiling, only to measure."""

    file: bytes
    tiling: AnyTiling | None


class DecodedPicture(Struct, frozen=True):
    """The answer to a `DecodeRequest`. A failure is answered with its cause, as a string."""

    size: Size  # if it was only measured, it may yet be turned on its side
    tiles: tuple[Tile, ...] = ()
    digests: tuple[bytes, ...] = ()  # for each tile, as in `PromptTile`


def _decode(request: DecodeRequest) -> DecodedPicture:
    picture = open_picture(request.file)
    if request.tiling is None:
        return DecodedPicture(Size(*picture.size))
    picture = as_shown(picture)
    tiles = tuple(Tile(part.height, part.width, part.tobytes()) for part in request.tiling.cut(picture))
    digests = tuple(hashlib.sha256(msgspec.msgpack.encode(tile)).digest() for tile in tiles)
    return DecodedPicture(Size(*picture.size), tiles, digests)


def _answer_to(request: bytes) -> bytes:
    answer: DecodedPicture | str
    try:
        answer = _decode(msgspec.msgpack.decode(request, type=DecodeRequest))
    except InvalidRequestError as error:
        answer = str(error)
    except MemoryError:
        answer = "takes too much memory to decode. Scale it down."
    except Exception as error:  # Pillow raises many kinds for a bad file
        answer = f"is cut off or damaged: {str(error).rstrip('.'):.200}."
    return msgspec.msgpack.encode(answer)


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # `open_picture` has a lower limit, and names the size
    serve_parent(_answer_to)
