"""Check that chat templates give the same prompt ids in shardctl as in transformers.

    python -m tests.reference.check_templates FOLDER_OR_FILE... [--tokenizer FOLDER] [--all] [--verbose]

It takes `*.jinja` files, such as those in llama.cpp's `models/templates`, and `tokenizer_config.json` files. Each
template's tags are added to one vocabulary: of bytes, or that of `--tokenizer`. The status is 1 if any prompt differs.

    same     The ids are equal.
    fuller   transformers leaves out a part of the chat, or refuses it, and shardctl shows all of it.
    refused  Neither takes the chat.
    DIFFERS  Anything else.

The last column says whether shardctl's row of tool-call formats writes a call as the template does, apart from white
space and ids. It is "-" where the template shows no calls, or has no row.
"""

import argparse
import difflib
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from datetime import date
from pathlib import Path

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.text.chat_messages import normalise_messages
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.broker.text.tool_call_formats import FALLBACK
from shardctl.broker.text.tools_in_messages import with_call_ids
from shardctl.client.keywords import parse_answer_format
from shardctl.shared.checkpoint.sources import open_container
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.options import ServeOptions
from tests.checkpoints import edit_json
from tests.models import TINY

TAG = re.compile(r"<[^<>\s'\"{}\\~+=]+>|<\|\"\|>|\[/?[A-Z_]{3,}\]")
# How the names begin of llama.cpp's templates for architectures that shardctl does not run. `--all` checks these too.
OTHER_FAMILIES = (
    "Apertus", "deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4", "IFM", "inclusionai", "Kimi-K3", "LFM",
    "MiniMax", "muse", "NVIDIA-Nemotron-Nano", "poolside", "Reka", "Spark", "tencent", "thinkingmachines", "upstage",
)  # fmt: skip
# These run, but are taught the fallback format of calls: their own is a turn under another role.
WITHOUT_A_ROW = ("GigaChat3-",)
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Which one"},
        "days": {"type": "integer", "description": "How many"},
    },
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells the sky", "parameters": PARAMETERS}}
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Tromsø", "days": 2}},
}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Is it cold up north?"}
ANSWER = {"role": "assistant", "content": "It often is."}
FOLLOW_UP = {"role": "user", "content": "And in June?"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "Sleet all week"}
THOUGHT = dict.fromkeys(("reasoning_content", "thinking"), "Ice comes to mind.")  # templates read one or the other
CHATS = {
    "plain": [QUESTION, ANSWER, FOLLOW_UP],
    "system": [SYSTEM, QUESTION, ANSWER, FOLLOW_UP],
    "tools": [SYSTEM, QUESTION, CALLING, RESULT],
    "after-tools": [QUESTION, CALLING, RESULT, ANSWER, FOLLOW_UP],
    "thinking": [QUESTION, ANSWER | THOUGHT, FOLLOW_UP],
    "think-tags": [QUESTION, ANSWER | {"content": "<think>\nIce comes to mind.\n</think>\n\nIt often is."}, FOLLOW_UP],
    "think-call": [QUESTION, CALLING | THOUGHT, RESULT],
}


class TemplateCheck:
    """One template with a vocabulary, as shardctl and as transformers load them."""

    def __init__(self, template, vocabulary, folder):
        shutil.copytree(TINY, folder)
        shutil.copy(vocabulary / "tokenizer_config.json", folder)
        edit_json(folder / "tokenizer_config.json", bos_token="<s>")  # which some templates cannot do without
        backend = Backend.from_file(str(vocabulary / "tokenizer.json"))
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(TAG.findall(template)))])
        backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        self._ours = Tokenizer(open_container(CheckpointResolver().describe(ServeOptions(str(folder))).source))
        from transformers import PreTrainedTokenizerFast  # after shardctl has silenced its advice

        self._theirs = PreTrainedTokenizerFast.from_pretrained(folder)

    def compare(self, messages):
        """Return the verdict, and how the prompts differ."""
        tools = [TOOL] if any("tool_calls" in message for message in messages) else None
        ours, our_text = self._our_prompt(messages, tools)
        theirs, their_text = self._their_prompt(messages, tools)
        difference = "\n".join(difflib.unified_diff(their_text.split("\n"), our_text.split("\n"), n=1, lineterm=""))
        if ours == theirs:
            return ("refused", our_text) if ours is None else ("same", "")
        parts = [message["content"].rpartition("\n")[2] for message in messages]
        if tools:
            parts += [TOOL["function"]["description"], CALL["function"]["arguments"]["city"]]
        is_ours_whole = ours is not None and all(part in our_text for part in parts)
        is_theirs_whole = theirs is not None and all(part in their_text for part in parts)
        return "fuller" if is_ours_whole and not is_theirs_whole else "DIFFERS", difference

    def compare_call(self):
        """Return the verdict on the row that the template was given, and what that row writes."""
        format = self._ours.call_format
        _, shown = self._their_prompt(CHATS["tools"], [TOOL])
        if format is FALLBACK or (not format.shows_calls and CALL["function"]["arguments"]["city"] not in shown):
            return "-", ""
        shown = re.sub(r', "id": "\w+"|\s', "", shown)
        calls = [(CALL["function"]["name"], CALL["function"]["arguments"])]
        written = [format.write(calls, call_id) for call_id in (CALL["id"], "0")]
        if format.other_head:
            written.append(calls[0][0].join(format.other_head) + json.dumps(calls[0][1], ensure_ascii=False))
        if any(re.sub(r"\s", "", call) in shown for call in written):
            return "same", ""
        return "DIFFERS", format.write(calls)

    def _our_prompt(self, messages, tools):
        answer_format = parse_answer_format(messages, {"tools": tools}, False)
        try:
            ids = self._ours.encode_chat(normalise_messages(messages), answer_format)
        except InvalidRequestError as error:
            return None, str(error)
        return ids, self._theirs.decode(ids)

    def _their_prompt(self, messages, tools):
        today = date.today().strftime("%d %b %Y")  # or Llama 3.1's template would give a day in 2024
        if pattern := self._ours.call_format.call_id:  # the caller of such a template must name the calls
            messages = list(with_call_ids(messages, pattern))
        try:
            ids = self._theirs.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, return_dict=False, date_string=today
            )
        except Exception as error:  # a template may raise anything
            return None, str(error)
        return ids, self._theirs.decode(ids)


def read_templates(paths):
    for path in paths:
        files = sorted([*path.rglob("*.jinja"), *path.rglob("tokenizer_config.json")]) if path.is_dir() else [path]
        for file in files:
            if file.suffix == ".jinja":
                yield file.stem, file.read_text("utf-8")
            elif isinstance(template := json.loads(file.read_bytes()).get("chat_template"), str):
                yield file.parent.name, template


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--tokenizer", type=Path, default=Path(TINY), help="a folder with a tokenizer.json")
    parser.add_argument("--all", action="store_true", help="also check the templates of families that do not run")
    parser.add_argument("--verbose", action="store_true", help="show how the prompts differ")
    options = parser.parse_args(arguments)
    counts = Counter()
    print(" ".join(f"{chat:11}" for chat in [*CHATS, "call"]))
    for name, template in read_templates(options.paths):
        if name.startswith(OTHER_FAMILIES + WITHOUT_A_ROW) and not options.all:
            continue
        with tempfile.TemporaryDirectory() as folder:
            check = TemplateCheck(template, options.tokenizer, Path(folder) / "model")
        results = {chat: check.compare(messages) for chat, messages in CHATS.items()} | {"call": check.compare_call()}
        counts.update(verdict for verdict, _ in results.values() if verdict != "-")
        print(" ".join(f"{verdict:11}" for verdict, _ in results.values()), name)
        for chat, (_, difference) in results.items():
            if options.verbose and difference:
                print(f"{chat}: {difference}")
    if not counts:
        parser.error("no template was found")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int("DIFFERS" in counts)


if __name__ == "__main__":
    sys.exit(main())
