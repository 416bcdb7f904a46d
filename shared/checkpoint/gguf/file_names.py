"""What the names of GGUF files say: which are the parts of one model, and in which quantisation."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from shardctl.shared.errors import ModelError, ModelNotFoundError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:8|16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*")
# Files that lie beside a model: its vision tower, a draft head, and the statistics that it was quantised by.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.", re.IGNORECASE)
# The towers' weights are published in 16 bits, so more gain nothing.
_MMPROJ_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")
_SAYS_NOTHING = {"MMPROJ", "MODEL", "GGUF", "GGML", "VISION"}


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def holds_only_gguf(files: Collection[str]) -> bool:
    """Whether they are the only weights. A config.json often lies beside them."""
    return any(map(is_gguf, files)) and not any(file.endswith(".safetensors") for file in files)


def parts_of(file: str) -> list[str]:
    """All parts of the split set that `file` belongs to, in order, or else just itself."""
    match = _PART.search(file)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", file) for number in range(1, int(match[2]) + 1)]


def check_parts(where: str, file: str, files: Collection[str]) -> None:
    parts = parts_of(file)
    if missing := [part for part in parts if part not in files]:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"The model in {where} is split into {len(parts)} parts, and lacks {missing[0]}{more}.")


def matching_models(files: Collection[str], wanted: str | None) -> list[str]:
    """The first part of each model among `files` that `wanted` may mean: a quantisation, a file's name, or any."""
    first_parts = {file: parts_of(file)[0] for file in files if is_gguf(file)}
    if wanted and is_gguf(wanted):
        return _with_name(first_parts, wanted)
    everything = sorted(set(first_parts.values()))
    models = [file for file in everything if not _COMPANION.search(PurePosixPath(file).name)]
    # Some publishers have one model both whole and split.
    models = [file for file in models if len(parts_of(file)) == 1 or _PART.sub("", file) not in models]
    models = models or everything  # reading one will then tell what it is
    return _with_quant(models, wanted.upper()) if wanted else models


def choose_model(where: str, files: Collection[str], wanted: str | None) -> str:
    """Return the first part of the one model that is meant, or raise with a list of the choices."""
    models = matching_models(files, None)
    found = matching_models(files, wanted)
    if not models:
        raise ModelNotFoundError(f"{where} has no GGUF files, so it has no {wanted}. Name it without that.")
    if not found:
        raise ModelNotFoundError(f"{where} has no {wanted}. It has {', '.join(_choices(models))}.")
    if len(found) > 1:
        choices = _choices(found)
        example = f"{where}:{'Q4_K_M' if 'Q4_K_M' in choices else choices[0]}"
        raise ModelError(f"{where} has several GGUF models: {', '.join(choices)}. Name one, as in {example}.")
    check_parts(where, found[0], files)
    return found[0]


def is_named_by_quant(folder: str) -> bool:
    return bool(_QUANT.fullmatch(folder.upper()))


def mmproj_files_for(model: str, files: Collection[str]) -> list[str]:
    """Those that may be its tower, best first. One name may leave out words of the other, but they may not differ."""
    own = _words(model)
    towers = [file for file in files if is_gguf(file) and "mmproj" in PurePosixPath(file).name.lower()]

    def rank(file: str) -> tuple[bool, int, int, str]:
        quant = _quant(file)
        precision = _MMPROJ_PRECISIONS.index(quant) if quant in _MMPROJ_PRECISIONS else len(_MMPROJ_PRECISIONS)
        is_elsewhere = PurePosixPath(file).parent != PurePosixPath(model).parent
        return is_elsewhere, len(_words(file) ^ own), precision, file

    return sorted((file for file in towers if _words(file) <= own or own <= _words(file)), key=rank)


def _words(file: str) -> set[str]:
    """Those of its name that say which model it is."""
    name = _QUANT.sub("", _PART.sub("", PurePosixPath(file).name).upper())
    return set(re.findall(r"[A-Z0-9]+", name)) - _SAYS_NOTHING


def _with_name(first_parts: dict[str, str], wanted: str) -> list[str]:
    """Failing its exact path, its name in any case and folder."""
    if wanted in first_parts:
        return [first_parts[wanted]]
    return [first for file, first in first_parts.items() if f"/{file}".lower().endswith(f"/{wanted}".lower())]


def _with_quant(models: list[str], wanted: str) -> list[str]:
    """Failing its whole name, any word of a file's path will do, as Q4_K_XL does for UD-Q4_K_XL."""
    word = re.compile(rf"(?<![A-Z0-9]){re.escape(wanted)}(?![A-Z0-9_])")
    return [file for file in models if _quant(file) == wanted] or [file for file in models if word.search(file.upper())]


def _quant(file: str) -> str | None:
    quants = _QUANT.findall(file.upper())
    return quants[-1] if quants else None


def _choices(models: list[str]) -> list[str]:
    """For each, the shortest thing to type."""
    quants = [_quant(file) for file in models]
    return [quant if quant and quants.count(quant) == 1 else file for file, quant in zip(models, quants, strict=True)]
