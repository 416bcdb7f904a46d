"""Names a model so that the broker can look for it only on the Hub, whatever files its machine has."""

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.aliases import full_name, suggestion
from shardctl.shared.models.references import parse_reference, short_reference
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import ModelStatus

_HUB = "https://huggingface.co/"
_MAX_NAME_LENGTH = 400


def hub_options(typed: str, name: str = "") -> ServeOptions:
    """The options that serve an alias, a Hub id or a Hub URL. Its id is `name`, or else the short form of what it is.

    The broker takes a name for a path if it has such a file or folder. So it gets a URL, and always a revision, with
    which it refuses a path even if one is spelt like that URL.
    """
    typed = typed.strip()
    reference = parse_reference(full_name(typed)) if len(typed) <= _MAX_NAME_LENGTH else None
    if reference is None or ".." in reference.repository:
        raise InvalidRequestError(
            f"{typed!r:.200} is not a model on the Hugging Face Hub. Give an alias, or an id such as "
            f"HuggingFaceTB/SmolLM2-360M-Instruct; a path needs `shardctl load`.{suggestion(typed[:_MAX_NAME_LENGTH])}"
        )
    short = f"{reference.repository}:{reference.gguf}" if reference.gguf else reference.repository
    options = ServeOptions(_HUB + short, revision=reference.revision or "main", names=(name or short,))
    options.check()
    return options


def is_served_from(model: ModelStatus, options: ServeOptions) -> bool:
    """Whether a served model is the checkpoint that `hub_options` named, without an adapter."""
    own = model.options
    if own is None or own.adapter or (own.revision or "main") != options.revision:
        return False
    return short_reference(own.name) == short_reference(options.name)
