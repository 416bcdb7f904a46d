"""What the speculation benchmark asks for, by the kind of answer."""

from benchmarks.prose import paragraphs

_CHAT = [
    "Why is the sky blue in the day and red at sunset?",
    "Give me some advice for a first job interview.",
    "What caused the fall of the Western Roman Empire?",
    "Tell me a short story about a lighthouse keeper.",
    "Explain to a child how vaccines work.",
]
_CODE = [
    "Write a Python function that finds an item in a sorted list by binary search.",
    "Write a Python class for a stack, with push, pop, peek and is_empty.",
    "Write a Python function that merges two sorted lists.",
    "Write a Python function that tests whether a number is prime, and one that lists the primes up to n.",
    "Write bubble sort in Python, with an example of its use.",
]
_EDITS = [
    "Correct any mistakes of spelling in this text, and give the whole text back.",
    "Give this text back with every quotation mark removed.",
    "Edit this text lightly so that it is easier to read.",
    "Give this text back in British spelling.",
    "Proofread this text, and give the corrected text.",
]


def prompts() -> dict[str, list[str]]:
    texts = [text for text in paragraphs() if 350 <= len(text) <= 500]
    editing = [f"{edit}\n\n{text}" for edit, text in zip(_EDITS, texts, strict=False)]
    return {"chat": _CHAT, "code": _CODE, "editing": editing}
