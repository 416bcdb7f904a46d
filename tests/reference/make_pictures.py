"""Write the tiny checkpoints that see, and reference outputs from transformers in float32. Needs torch.

Usage: python make_pictures.py OUTPUT_FOLDER [CHECKPOINT ...]

The checkpoints are the keys of `CHECKPOINTS`, and `real` for SmolVLM.
"""

import hashlib
import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from make_references import GEMMA4, QWEN3_5, SHAPE, byte_tokenizer, randomise
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

sys.path.append(str(Path(__file__).parents[1]))
import drawings

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_SHAPES = [("red", "circle", 640, 160), ("blue", "square", 640, 160), ("green", "circle", 640, 480)]
PICTURE = {"type": "image"}
REAL_CHAT = [{"role": "user", "content": [PICTURE, {"type": "text", "text": "Describe the picture in detail."}]}]
PATTERNS = [(150, 110, 0), (45, 131, 1)]
CHAT = [
    {"role": "user", "content": [PICTURE, {"type": "text", "text": "What is it?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "A rug."}]},
    {"role": "user", "content": [{"type": "text", "text": "And\n"}, PICTURE, {"type": "text", "text": " this?"}]},
]


def template(start, before, after, picture, generation):
    """The arguments are Jinja expressions."""
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ {picture!r} if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    turns = f"{{% for m in messages %}}{{{{ {before} }}}}{content}{{{{ {after} }}}}{{% endfor %}}"
    return f"{{{{ {start} }}}}{turns}{{% if add_generation_prompt %}}{{{{ {generation} }}}}{{% endif %}}"


# Like the first templates of its family, it takes only lists of parts, and writes nothing for a string.
IDEFICS3_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
GEMMA_ROLE = "('model' if m.role == 'assistant' else m.role)"
SPECIAL = dict(vocab_size=288, eos_token_id=256, bos_token_id=None, pad_token_id=None, max_position_embeddings=512)
TEXT = SHAPE | SPECIAL
SLIDING = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"] * 2)
VISION = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, patch_size=4)


def tokenizer_with(end, *others, **named):
    """The end of a turn has the id 256, and the other control tokens follow it."""
    backend = byte_tokenizer(end).backend_tokenizer
    backend.add_special_tokens([*others, *named.values()])
    start = dict(bos_token="<bos>") if "<bos>" in others else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token="<pad>", extra_special_tokens=named, **start
    )


def idefics3():
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", *grid]
    tokenizer = tokenizer_with("<end_of_utterance>", "<pad>", "<|im_start|>", *marks)
    pictures = transformers.Idefics3ImageProcessorPil(size=dict(longest_edge=64), max_image_size=dict(longest_edge=32))
    processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=16, chat_template=IDEFICS3_TEMPLATE)
    return processor, dict(
        model_type="idefics3", text_config=TEXT | dict(model_type="llama"), vision_config=VISION | dict(image_size=32),
        scale_factor=2, image_token_id=processor.image_token_id, pad_token_id=257,
    )  # fmt: skip


def gemma3():
    marks = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    tokenizer = tokenizer_with("<end_of_turn>", "<pad>", "<bos>", "<start_of_turn>", **marks)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in the real one, the breaks round a picture join their neighbours
    chat_template = template(
        "bos_token", rf"'<start_of_turn>' + {GEMMA_ROLE} + '\n'", r"'<end_of_turn>\n'", "<start_of_image>",
        r"'<start_of_turn>model\n'",
    )  # fmt: skip
    pictures = transformers.Gemma3ImageProcessorPil(size=dict(height=48, width=48), image_seq_length=36)
    # The real tower's heads have 72 values and its MLP 4,304: neither is a multiple of 32.
    vision = VISION | dict(hidden_size=96, intermediate_size=80, image_size=48, vision_use_head=False)
    return transformers.Gemma3Processor(pictures, tokenizer, chat_template, image_seq_length=36), dict(
        model_type="gemma3", text_config=TEXT | SLIDING | dict(head_dim=32), vision_config=vision,
        mm_tokens_per_image=36, boi_token_index=tokenizer.boi_token_id, eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )  # fmt: skip


def qwen3_5():
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = tokenizer_with("<|im_end|>", "<pad>", "<|im_start|>", *marks)
    chat_template = template(
        "''", r"'<|im_start|>' + m.role + '\n'", r"'<|im_end|>\n'", "<|vision_start|><|image_pad|><|vision_end|>",
        r"'<|im_start|>assistant\n'",
    )  # fmt: skip
    pictures = transformers.Qwen2VLImageProcessorPil(
        size=dict(shortest_edge=256, longest_edge=2560), patch_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    rope = dict(
        rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2],
        mrope_interleaved=True,
    )  # fmt: skip
    vision = dict(
        hidden_size=96, intermediate_size=64, depth=2, num_heads=4, patch_size=4, out_hidden_size=64,
        num_position_embeddings=36,
    )  # fmt: skip
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    return transformers.Qwen3VLProcessor(pictures, tokenizer, None, chat_template), dict(
        model_type="qwen3_5", text_config=TEXT | QWEN3_5 | dict(rope_parameters=rope), vision_config=vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )  # fmt: skip


def gemma4(text, vision):
    marks = dict(boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>")
    marks |= dict(boa_token="<|audio>", eoa_token="<audio|>", audio_token="<|audio|>")
    tokenizer = tokenizer_with("<turn|>", "<pad>", "<bos>", "<|turn>", "<|video|>", **marks)
    chat_template = template(
        "bos_token", rf"'<|turn>' + {GEMMA_ROLE} + '\n'", r"'<turn|>\n'", "<|image|>", r"'<|turn>model\n'"
    )
    pictures = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    sounds = transformers.Gemma4AudioFeatureExtractor()
    processor = transformers.Gemma4Processor(sounds, pictures, tokenizer, None, chat_template, image_seq_length=70)
    return processor, dict(
        model_type="gemma4", text_config=TEXT | GEMMA4 | SLIDING | dict(pad_token_id=257) | text,
        vision_config=VISION | dict(num_key_value_heads=4, position_embedding_size=224) | vision,
        video_token_id=processor.video_token_id, eoa_token_index=tokenizer.eoa_token_id,
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in marks if name != "eoa_token"},
    )  # fmt: skip


CHECKPOINTS = {
    "idefics3": idefics3,
    "gemma3": gemma3,
    "qwen3_5": qwen3_5,
    "gemma4": lambda: gemma4(
        dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=288),
        dict(head_dim=16, use_clipped_linears=True),
    ),
    "gemma4_bidirectional": lambda: gemma4(
        dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        dict(hidden_size=96, intermediate_size=64, head_dim=24, standardize=True),
    ),
}


def inputs_of(processor, messages, pictures):
    """The model's inputs, and the pixels of each tile as they are before they become floats."""
    tiles = []
    rescale = processor.image_processor.rescale

    def record(image, *arguments, **options):
        tiles.append(image.transpose(1, 2, 0).copy())
        return rescale(image, *arguments, **options)

    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    with patch.object(processor.image_processor, "rescale", record):
        return processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"), tiles


def greedy(model, inputs, count, stop_id):
    """The answer as `make_references.greedy` gives it, and the logits of each of its tokens."""
    output = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, eos_token_id=stop_id, pad_token_id=0, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    logits = torch.cat([row for row in output.logits if row.argmax() != stop_id])
    best = logits.log_softmax(-1).topk(2)
    return logits, dict(
        prompt_ids=inputs.input_ids[0].tolist(),
        tokens=best.indices[:, 0].tolist(),
        logprobs=[round(value, 5) for value in best.values[:, 0].tolist()],
        margins=[round(first - second, 5) for first, second in best.values.tolist()],
    )


def randomise_tower_buffers(model):
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith("std_bias"):
            buffer.normal_(std=3)
        elif name.endswith("std_scale"):
            buffer.uniform_(0.5, 1.5)


@torch.no_grad()
def write_tiny(folder, make):
    torch.manual_seed(1)
    # Without the processor for videos, which needs torchvision.
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        processor, settings = make()
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings))
    randomise(model)
    randomise_tower_buffers(model)
    if (family := settings["model_type"]).startswith("gemma"):
        # Its head is its embedding, so under a norm with positive scales it would repeat one token for ever.
        model.model.language_model.norm.weight.normal_(mean=-1 if family == "gemma3" else 0)
    model.to(torch.bfloat16).save_pretrained(folder)
    attributes = [name for name in processor.get_attributes() if name != "video_processor"]
    with patch.object(type(processor), "get_attributes", lambda *_: attributes):
        vars(processor).pop("video_processor", None)
        processor.save_pretrained(folder)
        inputs, tiles = inputs_of(processor, CHAT, [drawings.pattern(*arguments) for arguments in PATTERNS])
    write_expected(folder, inputs, tiles)


def write_expected(folder, inputs, tiles):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    output = model(**inputs, output_hidden_states=True)
    is_row = (inputs.input_ids[0] == model.config.image_token_id).numpy()
    spans = np.flatnonzero(np.diff(is_row)).reshape(-1, 2) + 1
    arrays = {}
    for index, (pixels, (start, end)) in enumerate(zip(tiles, spans, strict=True)):
        arrays |= {f"pixels{index}": pixels, f"rows{index}": output.hidden_states[0][0, start:end].numpy()}
    if "image_grid_thw" in inputs:
        rope, _ = model.model.get_rope_index(inputs.input_ids, inputs.mm_token_type_ids, inputs.image_grid_thw)
        arrays["rope_positions"] = rope[:, 0].T.contiguous().int().numpy()
    # Before a tile, at its start, inside it, at its end and after it.
    positions = [int(p) for start, end in spans[[0, -1]] for p in (start - 1, start, start + 9, end - 1, end)]
    answer_logits, case = greedy(model, inputs, 16, stop_id=SPECIAL["vocab_size"])
    arrays["logits"] = torch.cat([output.logits[0, positions], answer_logits]).numpy()
    positions += range(len(is_row) - 1, len(is_row) - 1 + len(answer_logits))
    case |= dict(messages=CHAT, patterns=PATTERNS, starts=spans[:, 0].tolist(), logit_positions=positions)
    (folder / "expected.json").write_text(json.dumps(case))
    np.savez_compressed(folder / "expected.npz", **arrays)


@torch.no_grad()
def write_real(path):
    processor = AutoProcessor.from_pretrained(REAL_MODEL)
    model = AutoModelForImageTextToText.from_pretrained(REAL_MODEL, dtype=torch.float32)
    with path.open("w", encoding="utf-8") as lines:
        for shape in REAL_SHAPES:
            inputs, tiles = inputs_of(processor, REAL_CHAT, [drawings.shape(*shape)])
            _, case = greedy(model, inputs, 24, model.generation_config.eos_token_id)
            case |= dict(text=processor.decode(case["tokens"]), messages=REAL_CHAT, shape=shape)
            case["tile_hashes"] = [hashlib.sha256(pixels.tobytes()).hexdigest() for pixels in tiles]
            print(json.dumps(case, separators=(",", ":")), file=lines, flush=True)


if __name__ == "__main__":
    output = Path(sys.argv[1])
    for name in sys.argv[2:] or [*CHECKPOINTS, "real"]:
        if name == "real":
            write_real(output / "smolvlm-256m-instruct.jsonl")
        else:
            write_tiny(output / "pictures" / name, CHECKPOINTS[name])
