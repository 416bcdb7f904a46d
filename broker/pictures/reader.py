"""Turns the files that came with a prompt into tiles, and finds where the prompt holds them."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from shardctl.broker.core.interfaces import PromptTile
from shardctl.broker.pictures import decoder_process
from shardctl.broker.pictures.decoder_process import DecodedPicture, DecodeRequest
from shardctl.broker.pictures.families import TILINGS, AnyTiling
from shardctl.broker.pictures.tiling import Size
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelError
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower
from shardctl.shared.net.child_processes import ChildEndedError, ChildPool

PICTURE_CPU_SECONDS = 20.0
REQUEST_SECONDS = 60.0  # for all the pictures of one request

_DECODERS = ChildPool(decoder_process.__name__, cache_bytes=128_000_000)
_decode_answer = msgspec.msgpack.Decoder(DecodedPicture | str).decode


class PictureReader:
    """Reads the pictures for one model. It is slow, and safe to use from several threads."""

    def __init__(self, tower: Tower, config: Mapping[str, Any], token_id: Callable[[str], int | None]) -> None:
        """`config` is the manifest's. `token_id` gives None for a token that the model lacks."""
        settings = Config(config)
        self._tower = tower
        self._tiling = TILINGS[tower.kind].read(
            Config(settings.section("image_processor")), Config(settings.section("vision_config")), tower
        )
        self.tokens = self._tiling.tokens
        if token_id(self.tokens.row) is None:  # as in many of Gemma 3's GGUF files
            self.tokens = self.tokens._replace(row="<pad>")
        self._row_id = token_id(self.tokens.row)
        if self._row_id is None or token_id(self.tokens.placeholder) is None:
            raise ModelError(
                f"The tokenizer has no {self.tokens.placeholder}, so the vision tower belongs to another model. "
                "Give the right one with --mmproj, or serve text alone with --mmproj off."
            )

    def decode(self, files: Sequence[bytes], context: int) -> list[DecodedPicture]:
        """The sizes of all of them are checked before any is decoded."""
        deadline = time.monotonic() + REQUEST_SECONDS
        measured = _ask_decoder(files, None, deadline)
        rows = sum(self._rows(tile) for picture in measured for tile in self._tiling.tile_sizes(picture.size))
        if rows > context:
            raise ContextLengthError(
                f"The pictures take {rows:,} tokens, and the context holds {context:,}. Send fewer, or serve the "
                "model with a larger --context."
            )
        return _ask_decoder(files, self._tiling, deadline)

    def spelling(self, picture: DecodedPicture) -> str:
        """The text that takes the place of its placeholder."""
        tile = picture.tiles[0]
        return self._tiling.spelling(picture.size, self.tokens.row * self._tower.rows(tile.height, tile.width))

    def place(self, prompt: list[int], pictures: Sequence[DecodedPicture]) -> tuple[PromptTile, ...]:
        """Find the tiles by the prompt's ids, which are all that a resuming client sends of its messages."""
        places = [at for at, token in enumerate(prompt) if token == self._row_id]
        tiles = [pair for picture in pictures for pair in zip(picture.digests, picture.tiles, strict=True)]
        counts = [self._tower.rows(tile.height, tile.width) for _, tile in tiles]
        if len(places) != sum(counts):
            raise _mismatch(f"It has {len(places):,} tokens for pictures, and they need {sum(counts):,}")
        if len(prompt) - 1 in places[-1:]:
            raise InvalidRequestError("The prompt ends within a picture. Add the text that follows it.")
        placed = []
        used = 0
        for (digest, tile), rows in zip(tiles, counts, strict=True):
            start = places[used]
            used += rows
            if places[used - 1] != start + rows - 1:
                raise _mismatch(f"Its tokens from number {start:,} on are for a picture of another size")
            placed.append(PromptTile(start, rows, digest, tile))
        return tuple(placed)

    def rope_positions(self, prompt_length: int, tiles: Sequence[PromptTile]) -> bytes:
        return self._tiling.rope_positions(prompt_length, tiles) if tiles else b""

    def _rows(self, tile: Size) -> int:
        return self._tower.rows(tile.height, tile.width)


def _ask_decoder(files: Sequence[bytes], tiling: AnyTiling | None, deadline: float) -> list[DecodedPicture]:
    pictures = []
    for number, file in enumerate(files, 1):
        if time.monotonic() >= deadline:
            raise InvalidRequestError(f"The pictures take more than {REQUEST_SECONDS:g} s to decode. Scale them down.")
        request = msgspec.msgpack.encode(DecodeRequest(file, tiling))
        try:
            answer = _decode_answer(_DECODERS.ask(request, PICTURE_CPU_SECONDS))
        except ChildEndedError as end:
            if end.ran_out_of_time:
                answer = f"takes more than {PICTURE_CPU_SECONDS:g} s to decode. Scale it down."
            else:
                answer = f"cannot be read: its decoder ended with status {end.status}."
        if isinstance(answer, str):
            raise InvalidRequestError(f"Picture {number} {answer}")
        pictures.append(answer)
    return pictures


def _mismatch(how: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The prompt does not match its pictures. {how}. With token ids, send the pictures that they were made for."
    )
