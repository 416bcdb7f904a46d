"""How a model that embeds or reranks turns the hidden states of a text into one vector."""

from typing import Literal

from msgspec import Struct


class Pooling(Struct, frozen=True, omit_defaults=True):
    """What such a model has in place of a head."""

    mode: Literal["cls", "mean", "last"]  # the first row, the mean of all rows, or the last row
    width: int  # of the vector; a reranker's is its one score
    normalise: bool = False  # the vector is scaled to a length of 1
    is_reranker: bool = False  # it reads a query and a document together, and a classifier scores them
    lower_case: bool = False  # texts are put in lower case before they are tokenized
