"""The rules of one grammar while it is being written, in llguidance's dialect of Lark."""

import hashlib
import json
from collections.abc import Callable

from shardctl.broker.text.tool_call_formats import ID, ID_PATTERN, TAG

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
MAX_IN_ANY_ORDER = 64  # the bits in a rule's parameter


class Rules:
    """A set of rules. Each is named by its content, so one that many tools share is compiled once."""

    def __init__(self, control_token: Callable[[str], int | None]) -> None:
        self._control_token = control_token  # the id of the control token with this text, if there is one
        self._lines: dict[str, None] = {}  # an ordered set

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def draft(self) -> "Rules":
        """Return an empty set, for rules that may not be kept."""
        return Rules(self._control_token)

    def keep(self, draft: "Rules") -> None:
        self._lines |= draft._lines

    def define(self, name: str, body: str) -> None:
        self._lines[f"{name}: {body}"] = None

    def rule(self, body: str) -> str:
        name = name_of(body)
        self.define(name, body)
        return name

    def terminal(self, body: str) -> str:
        """Name a regular expression, which may use `&` and `~`."""
        name = name_of(body).upper()
        self.define(name, body)
        return name

    def token(self, text: str) -> str | None:
        """Match the control token with this text, if the model has one. No text matches such a token."""
        token = self._control_token(text)
        return None if token is None else f"<[{token}]>"

    def literal(self, text: str) -> str:
        """Match exactly this text, with a control token for each tag that has one."""
        if ID in text:
            return f" /{ID_PATTERN}/ ".join(map(self.literal, text.split(ID)))
        parts = []
        plain = ""
        for index, piece in enumerate(TAG.split(text)):
            if index % 2 and (token := self.token(piece)):
                parts += [quoted(plain), token]
                plain = ""
            else:
                plain += piece
        parts.append(quoted(plain))
        return " ".join(part for part in parts if part != NOTHING) or NOTHING

    def up_to(self, lead: str, marker: str) -> str:
        """Match `lead` and then the first marker, written as text or with its control tokens."""
        body = f"{lead} {quoted(marker)}"
        as_text = name_of(f"lazy {body}")
        self.define(f"{as_text}[lazy]", body)
        if self.literal(marker) == quoted(marker):
            return as_text
        # The lexer does not go back, so text before the first tag must be one terminal with the lead.
        plain = TAG.split(marker)[0]
        if plain:
            lead = self.terminal(f"{lead} {quoted(plain)}")
        return self.rule(f"{as_text} | {lead} {self.literal(marker.removeprefix(plain))}")

    def repeated(self, item: str, separator: str, least: int, most: int | None) -> str:
        """Match a list of at least one item."""
        if most == 1:
            return item
        return f"{item} ({separator} {item}){{{least - 1},{'' if most is None else most - 1}}}"

    def members(self, entries: dict[str, str], required: set[str], other: str | None, separator: str) -> str:
        """Match the entries of an object by their keys: in any order if they are few enough, or else in this one."""
        if 1 <= len(entries) <= MAX_IN_ANY_ORDER:
            return self._in_any_order(
                required=[entry for key, entry in entries.items() if key in required],
                optional=[entry for key, entry in entries.items() if key not in required],
                repeated=other,
                separator=separator,
            )
        # Built from the end: what may come from here on, if nothing has come yet, and if something has.
        later = self.rule(f"({separator} {other})*") if other else NOTHING
        first = self.rule(f"({other} {later})?") if other else NOTHING
        for key, entry in reversed(entries.items()):
            skips = key not in required
            first = self.rule(f"{entry} {later}" + (f" | {first}" if skips else ""))
            later = self.rule(f"{separator} {entry} {later}" + (f" | {later}" if skips else ""))
        return first

    def _in_any_order(self, required: list[str], optional: list[str], repeated: str | None, separator: str = "") -> str:
        """Match each required entry once, each optional one at most once, and any number of the repeated one."""
        entries = required + optional
        rest = name_of(repr((required, optional, repeated, separator)))  # its parameter has a bit for each entry seen
        first = [] if required else [NOTHING]
        later = [f"{NOTHING} %if is_ones([0:{len(required)}])" if required else NOTHING]
        for bit, entry in enumerate(entries):
            first.append(f"{entry} {rest}::{1 << bit:#x}")
            later.append(f"{separator} {entry} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if repeated:
            first.append(f"{repeated} {rest}::0x0")
            later.append(f"{separator} {repeated} {rest}::_")
        self.define(f"{rest}::_", " | ".join(later))
        return self.rule(" | ".join(first))


def name_of(content: str) -> str:
    return f"r_{hashlib.sha256(content.encode()).hexdigest()[:20]}"


def quoted(text: str) -> str:
    """Match exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
