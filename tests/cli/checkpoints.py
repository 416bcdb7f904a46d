"""Ways to alter a copy of the tiny checkpoint."""

from tests.checkpoints import edit_json


def rename_tensor(folder, name):
    """To a name of the same length, so that the offsets hold."""
    weights = folder / "model.safetensors"
    content = weights.read_bytes()
    assert name.encode() in content
    weights.write_bytes(content.replace(name.encode(), name.upper().encode(), 1))


def make_endless(folder):
    """With no end-of-text token and a long context, an answer without a KV cache outlasts any test."""
    edit_json(folder / "config.json", max_position_embeddings=8192)
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
