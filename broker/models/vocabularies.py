"""Whether one model can draft for another: their token ids must mean the same text."""

from itertools import zip_longest

from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Model

# Models of one family pad their vocabulary to different sizes, and name some spare tokens differently.
_MOST_DIFFERENCES = 0.002


def check_same_vocabulary(draft_name: str, draft: Model, target_name: str, target: Model) -> None:
    pairs = list(zip_longest(_spellings(draft), _spellings(target), fillvalue=b""))
    differing = [token for token, (one, other) in enumerate(pairs) if one != other]
    if len(differing) > _MOST_DIFFERENCES * len(pairs):
        raise ModelError(
            f"The draft model {draft_name} has another vocabulary than {target_name}: {len(differing):,} of "
            f"{len(pairs):,} tokens differ. Choose a smaller model of the same family."
        )


def _spellings(model: Model) -> list[bytes]:
    """Control tokens and padding are empty."""
    tokenizer = Tokenizer(open_container(model.source))
    return list(map(tokenizer.bytes_of, range(model.architecture.vocabulary)))
