"""Random schemas on their way to a grammar, and random answers on their way through the output parser.

The tests run a few seeds. To run more: python -m tests.broker.text.fuzz SECONDS [FIRST_SEED]
"""

import itertools
import json
import random
import re
import sys
import time
from collections import Counter

from shardctl.broker.text.thinking_formats import THINKING_FORMATS
from shardctl.broker.text.tool_call_formats import GEMMA_4, QWEN, QWEN_CODER, TOOL_CALL_FORMATS, ArgumentTags, QuoteTag
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool
from shardctl.shared.protocol.schema_limits import resolve
from tests.broker.text.scripted import END, ScriptedModel

KEYS = ["a", "ab", "b", "type", "x y", "é", 'q"', "a>b", "", "a\nb", "$ref", "a/b"]
VALUES = [
    None,
    True,
    False,
    0,
    1,
    -3,
    2.5,
    3.0,
    "",
    "a",
    "1",
    "true",
    "None",
    " a ",
    "a\n",
    "<b>",
    "<eos>",
    [],
    [1],
    {},
    {"a": 1},
]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a+$", "b", "^a|b$", "^[0-9]{2}$", "(?=a)", r"\d/", r"^\w\s$", "(", "", "^$", r"a\$"]
REFERENCES = ["#", "#/$defs/d", "#/$defs/e", "#/properties/a", "#/missing"]
MAX_TOKENS = 600


def random_schema(rng, depth, is_damaged):
    """Return a valid schema, or a damaged one, in which a keyword may have any value."""
    if rng.random() < 0.05:
        return rng.random() < 0.7

    def child():
        return random_schema(rng, depth - 1, is_damaged)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    makers = {
        "type": lambda: rng.sample(TYPES, 2),
        "enum": lambda: rng.sample(VALUES, 3),
        "const": lambda: rng.choice(VALUES),
        "pattern": lambda: rng.choice(PATTERNS),
        "format": lambda: rng.choice(["date", "uuid", "unknown"]),
        "$ref": lambda: rng.choice(REFERENCES),
        "required": lambda: rng.sample(KEYS, 1),
        "uniqueItems": lambda: True,
    }
    for keyword in ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"):
        makers[keyword] = lambda: rng.choice([0, 1, 2, 3, 45])
    if depth > 0:
        makers |= dict.fromkeys(("items", "additionalProperties", "not"), child)
        makers |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: some(child))
        makers["patternProperties"] = lambda: {rng.choice(PATTERNS): child()}
    schema = {"type": rng.choice(TYPES)} if rng.random() < 0.7 else {}
    if depth > 0 and schema.get("type") == "object":
        schema = random_object(rng, depth, is_damaged)
    if depth > 0 and schema.get("type") == "array":
        schema["items"] = child()
    for keyword in rng.sample(list(makers), rng.choice([0, 0, 1, 1, 2])):
        schema[keyword] = rng.choice(VALUES) if is_damaged and rng.random() < 0.4 else makers[keyword]()
    return schema


def random_object(rng, depth, is_damaged):
    keys = rng.sample(KEYS, rng.randint(0, 3))
    properties = {key: random_schema(rng, depth - 1, is_damaged) for key in keys}
    schema = {"type": "object", "properties": properties, "required": keys[: rng.randint(0, 3)]}
    if rng.random() < 0.5:
        schema["additionalProperties"] = False
    if is_damaged and rng.random() < 0.2:
        schema[rng.choice(list(schema))] = rng.choice(VALUES)
    return schema


def fits(value, schema, root):
    """Validate the keywords that `random_schema` uses. It passes over `format`, and patterns with escapes."""
    if isinstance(schema, bool):
        return schema

    def count(keyword):
        return sum(fits(value, option, root) for option in schema[keyword])

    def is_one_of(values):
        return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in values)

    kind = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}.get(
        type(value), "number"
    )
    kinds = {kind, "integer"} if kind == "number" and (isinstance(value, int) or value.is_integer()) else {kind}
    checks = {
        "type": lambda names: bool(kinds & ({names} if isinstance(names, str) else set(names))),
        "enum": is_one_of,
        "const": lambda const: is_one_of([const]),
        "$ref": lambda reference: fits(value, resolve(root, reference) or resolve(root, reference) is not False, root),
        "not": lambda other: not fits(value, other, root),
        "anyOf": lambda _: count("anyOf") > 0,
        "oneOf": lambda _: count("oneOf") == 1,
        "allOf": lambda options: count("allOf") == len(options),
    }
    if kind == "number":
        checks |= {"minimum": lambda least: value >= least, "maximum": lambda most: value <= most}
    if size := {"string": "Length", "array": "Items", "object": "Properties"}.get(kind):
        checks |= {f"min{size}": lambda least: len(value) >= least, f"max{size}": lambda most: len(value) <= most}
    if kind == "string":
        checks["pattern"] = lambda pattern: "\\" in pattern or re.search(pattern, value)
    parts = []
    if kind == "array":
        parts = zip(
            value,
            itertools.chain(schema.get("prefixItems", []), [schema.get("items", True)] * len(value)),
            strict=False,
        )
    if kind == "object":
        checks["required"] = lambda keys: set(keys) <= set(value)
        for key, item in value.items():
            own = [part for pattern, part in schema.get("patternProperties", {}).items() if re.search(pattern, key)]
            if key in schema.get("properties", {}):
                own.append(schema["properties"][key])
            parts += [(item, part) for part in own or [schema.get("additionalProperties", True)]]
    are_parts_valid = all(fits(item, part, root) for item, part in parts)
    return are_parts_valid and all(check(schema[keyword]) for keyword, check in checks.items() if keyword in schema)


class TooLongError(Exception):
    pass


def random_writer(rng, model, format):
    """Choose tokens at random, with a taste for those that close what is open, or no answer would ever end."""
    closers = [b'"', b"}", b"]", b",", format.after_arguments.encode()]
    if isinstance(format.arguments, QuoteTag):
        closers += [format.arguments.tag.encode(), b":"] * 2
    if isinstance(tags := format.arguments, ArgumentTags):
        closers += [tags.after_value.encode(), tags.before_value.encode()] * 2
    count, plan = itertools.count(), b""

    def choose(allowed):
        nonlocal plan
        if next(count) > MAX_TOKENS:
            raise TooLongError
        if END in allowed:
            return END
        if not plan and rng.random() < 0.5:
            plan = rng.choice(closers)
        planned = [token for token in allowed if plan.startswith(model.bytes_of(token))] if plan else []
        token = planned[-1] if planned else rng.choice(allowed)
        plan = plan.removeprefix(model.bytes_of(token)) if planned else b""
        return token

    return choose


def check_schema(seed):
    """A schema is refused plainly, unless it is a lax tool's. If not, whatever its grammar lets through is valid."""
    rng = random.Random(seed)
    is_damaged = rng.random() < 0.3
    schema = random_object(rng, 3, is_damaged)
    if rng.random() < 0.15:
        schema = {rng.choice(["anyOf", "allOf"]): [schema, random_object(rng, 2, is_damaged)]}
    schema["$defs"] = {"d": random_object(rng, 2, is_damaged), "e": random_schema(rng, 1, is_damaged)}
    format = rng.choice([QWEN, QWEN_CODER, GEMMA_4, rng.choice(TOOL_CALL_FORMATS)])
    use = rng.choice(["lax", "lax", "strict", "strict", "response"])
    answer_format = AnswerFormat(json_schema=schema)
    if use != "response":
        tools = (Tool("f", None, schema, use == "strict"),)
        answer_format = AnswerFormat(is_chat=True, tools=tools, tool_choice="required", only_tool="f")
    model = ScriptedModel(format, has_tokens=rng.random() < 0.5)
    case = f"{use} {format.signs} {json.dumps(schema)}"
    try:
        _, text, calls = model.write(answer_format, random_writer(rng, model, format))
    except TooLongError:
        return "unfinished"
    except InvalidRequestError as error:
        assert use != "lax" and "followed further" not in str(error), f"{error} {case}"
        return "refused"
    if use != "response":
        assert (text, [name for name, _ in calls]) == ("", ["f"]), f"{calls} {case}"
        text = calls[0][1]
    value = json.loads(text)
    if use != "lax" and not is_damaged:
        try:
            assert fits(value, schema, schema), f"{text} does not fit {case}"
        except RecursionError:  # a reference to itself, which says nothing
            return "answered"
        return "valid"
    return "answered"


def check_parser(seed):
    """However an answer is cut into tokens, and whatever it holds, the parser gives the same result."""
    rng = random.Random(seed)
    format, thinking_format = rng.choice(TOOL_CALL_FORMATS), rng.choice(THINKING_FORMATS)
    model = ScriptedModel(format, False, thinking_format)
    tools = (Tool("f", None, random_object(rng, 2, is_damaged=True)), Tool("fg"))
    tags = sorted(format.tags | thinking_format.tags)
    calls = [(rng.choice(tools).name, {key: rng.choice(VALUES) for key in rng.sample(KEYS, 2)}) for _ in range(2)]
    fragments = [*tags, thinking_format.start, thinking_format.end, " ", "\n", "é", "{", "}", '"', "\\", "<", "a"]
    text = "".join(rng.choices(fragments, k=rng.randint(0, 6))) + format.write(calls[: rng.randint(1, 2)])
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *fragments]) + text[at + rng.randint(0, 4) :]
    raw, state = text.encode(), rng.choice(["never", "maybe", "begun"])
    whole = model.parse(tools, [raw], state)
    for cuts in (range(len(raw)), rng.sample(range(len(raw)), len(raw) // 4)):
        pieces = [raw[a:b] for a, b in itertools.pairwise(sorted({0, len(raw), *cuts}))]
        assert model.parse(tools, pieces, state) == whole, f"{state} {text!r}"
    return "with calls" if whole[2] else "without calls"


def main(seconds, first_seed=0):
    has_failed = False
    for check, share in ((check_schema, 0.8), (check_parser, 0.2)):
        counts, deadline = Counter(), time.monotonic() + seconds * share
        for seed in itertools.takewhile(lambda _, end=deadline: time.monotonic() < end, itertools.count(first_seed)):
            try:
                counts[check(seed)] += 1
            except Exception as error:
                counts["FAILED"] += 1
                has_failed = True
                print(f"{check.__name__}({seed}): {error!r}")
        print(f"{check.__name__}: {counts.total()} cases, {dict(counts)}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
