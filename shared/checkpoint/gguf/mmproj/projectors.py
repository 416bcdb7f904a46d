"""What llama.cpp's converter makes of the towers of SmolVLM, Gemma 3, Gemma 4 and Qwen3.5."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from shardctl.shared.checkpoint.encodings.derived import PLUS_ONE
from shardctl.shared.checkpoint.encodings.patches import CHANNELS_FIRST, FIRST_FRAME
from shardctl.shared.checkpoint.gguf.header import Header
from shardctl.shared.checkpoint.gguf.mmproj.projector import Projector
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.models.config import unsupported

# Pillow's filters.
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3


def _siglip_tensors(prefix: str) -> dict[str, str]:
    return {
        "patch_embd": f"{prefix}embeddings.patch_embedding",
        "position_embd": f"{prefix}embeddings.position_embedding",
        "post_ln": f"{prefix}post_layernorm",
    }


class SiglipProjector(Projector):
    """Square tiles of one size."""

    layer_tensors: ClassVar = {
        "ln1": "layer_norm1",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.out_proj",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def __init__(self, header: Header, text_config: Mapping[str, Any], text_metadata: Mapping[str, Any]) -> None:
        """Early files call the first matrix of each MLP `ffn_down`, and the second `ffn_up`."""
        super().__init__(header, text_config, text_metadata)
        if self.shape_of("v.blk.0.ffn_down.weight")[0] != self.hidden:
            self.stored = {_with_up_and_down_swapped(name): info for name, info in self.stored.items()}

    def vision_config(self) -> dict[str, Any]:
        return super().vision_config() | {"image_size": self.side, "layer_norm_eps": self.norm_eps}

    @property
    def side(self) -> int:
        return self.metadata.required("image_size", int)

    def rows(self, merge: int) -> int:
        return (self.side // self.patch // merge) ** 2


class Idefics3Projector(SiglipProjector):
    """Where an early file does not say, a picture is four tiles long, which is transformers' default."""

    name = "idefics3"
    model_types: ClassVar = {"llama": "idefics3"}
    tokens: ClassVar = {"image_token_id": "<image>"}
    model_tensors = _siglip_tensors("vision_model.") | {"mm.model.fc": "connector.modality_projection.proj"}
    layer_prefix = "vision_model.encoder.layers."

    def config(self) -> dict[str, Any]:
        return super().config() | {"scale_factor": self._merge}

    def image_processor(self) -> dict[str, Any]:
        return super().image_processor() | {
            "do_image_splitting": True,
            "image_seq_len": self.rows(self._merge),
            "max_image_size": {"longest_edge": self.side},
            "resample": _LANCZOS,
            "size": {"longest_edge": self.metadata.get("preproc_image_size", 4 * self.side)},
        }

    @property
    def output_width(self) -> int:
        return self.shape_of("mm.model.fc.weight")[0]

    @property
    def _merge(self) -> int:
        return self.metadata.required("projector.scale_factor", int)


class Gemma3Projector(SiglipProjector):
    """The gain of the projector's norm has its 1 added."""

    name = "gemma3"
    model_types: ClassVar = {"gemma3_text": "gemma3"}
    tokens: ClassVar = {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
    model_tensors = _siglip_tensors("vision_tower.vision_model.") | {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }
    layer_prefix = "vision_tower.vision_model.encoder.layers."

    def config(self) -> dict[str, Any]:
        config = super().config() | {"mm_tokens_per_image": self._rows}
        if "<image_soft_token>" in self.vocabulary:  # in many files, the vocabulary ends just before it
            config["image_token_index"] = self.vocabulary.index("<image_soft_token>")
        return config

    def image_processor(self) -> dict[str, Any]:
        size = {"height": self.side, "width": self.side}
        return super().image_processor() | {"image_seq_length": self._rows, "resample": _BILINEAR, "size": size}

    def tensors(self) -> dict[str, TensorInfo]:
        tensors = super().tensors()
        name = "multi_modal_projector.mm_soft_emb_norm.weight"
        if name in tensors:
            if tensors[name].dtype != "F32":
                raise ValueError("its mm.soft_emb_norm.weight is not stored as F32")
            tensors[name] = replace(tensors[name], dtype=PLUS_ONE)
        return tensors

    @property
    def output_width(self) -> int:
        return self.shape_of("mm.input_projection.weight")[-1]

    @property
    def _rows(self) -> int:
        return self.rows(self.metadata.get("projector.scale_factor", 4))


_GEMMA4_LINEARS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class Gemma4Projector(Projector):
    """The patch embedding is stored as a convolution, and each limit of a product as a list of one."""

    name = "gemma4v"
    model_types: ClassVar = {"gemma4_text": "gemma4"}
    tokens: ClassVar = {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
    model_tensors: ClassVar = {
        "patch_embd": "vision_tower.patch_embedder.input_proj",
        "position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "std_bias": "vision_tower.std_bias",
        "std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    layer_tensors: ClassVar = {
        "ln1": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **_GEMMA4_LINEARS,
        **{f"{name}.weight": f"{module}.linear.weight" for name, module in _GEMMA4_LINEARS.items()},
    }
    layer_prefix = "vision_tower.encoder.layers."

    def text_settings(self) -> dict[str, Any]:
        """No file says whether the rows of a picture see each other. They do in the models without layer embeddings."""
        return {
            "use_bidirectional_attention": None if self.text_config["hidden_size_per_layer_input"] else "vision",
            "pad_token_id": self.text_metadata.get("tokenizer.ggml.padding_token_id", 0),
        }

    def vision_config(self) -> dict[str, Any]:
        _, positions, _ = self.shape_of("v.position_embd.weight")
        return super().vision_config() | {
            "head_dim": self.shape_of("v.blk.0.attn_q_norm.weight")[0],
            "num_key_value_heads": self.heads,
            "pooling_kernel_size": self._merge,
            "position_embedding_size": positions,
            "rms_norm_eps": self.norm_eps,
            "standardize": "v.std_bias" in self.stored,
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self.stored,
        }

    def image_processor(self) -> dict[str, Any]:
        pixels = self.metadata.optional("image_max_pixels", int)
        return super().image_processor() | {
            "max_soft_tokens": pixels // (self.patch * self._merge) ** 2 if pixels else 280,
            "patch_size": self.patch,
            "pooling_kernel_size": self._merge,
            "resample": _BICUBIC,
        }

    def tensors(self) -> dict[str, TensorInfo]:
        tensors = super().tensors()
        name = "vision_tower.patch_embedder.input_proj.weight"
        if stored := tensors.get(name):
            tensors[name] = replace(stored, dtype=stored.dtype + CHANNELS_FIRST)
        return tensors

    @property
    def output_width(self) -> int:
        return self.shape_of("mm.input_projection.weight")[0]

    @property
    def _merge(self) -> int:
        return self.metadata.get("projector.scale_factor", 3)


class Qwen35Projector(Projector):
    """The patch embedding has a tensor for each of its two frames. The limits on pixels are the published ones."""

    name = "qwen3vl_merger"
    model_types: ClassVar = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
    tokens: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    model_tensors: ClassVar = {
        "patch_embd": "visual.patch_embed.proj",
        "patch_embd.weight.1": "visual.patch_embed.proj.weight.1",
        "position_embd": "visual.pos_embed",
        "post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    layer_tensors: ClassVar = {
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    layer_prefix = "visual.blocks."

    def mismatch(self) -> str | None:
        has_deepstack = any(self.metadata.optional("is_deepstack_layers", list[bool]) or ())
        return super().mismatch() or ("it has the deepstack layers of Qwen3-VL" if has_deepstack else None)

    def text_settings(self) -> dict[str, Any]:
        """The file has a fourth section, which is empty."""
        key = f"{self.text_metadata.required('general.architecture', str)}.rope.dimension_sections"
        sections = self.text_metadata.required(key, list[int])
        if any(sections[3:]):
            raise unsupported(key, sections)
        rope = self.text_config["rope_parameters"] | {"mrope_section": sections[:3], "mrope_interleaved": True}
        return {"rope_parameters": rope}

    def vision_config(self) -> dict[str, Any]:
        config = super().vision_config()
        config["depth"] = config.pop("num_hidden_layers")
        config["num_heads"] = config.pop("num_attention_heads")
        return config | {
            "num_position_embeddings": self.shape_of("v.position_embd.weight")[0],
            "out_hidden_size": self.output_width,
            "spatial_merge_size": self._merge,
            "temporal_patch_size": 2,
        }

    def image_processor(self) -> dict[str, Any]:
        return super().image_processor() | {
            "merge_size": self._merge,
            "patch_size": self.patch,
            "resample": _BICUBIC,
            "size": {
                "shortest_edge": self.metadata.get("image_min_pixels", 256**2),
                "longest_edge": self.metadata.get("image_max_pixels", 4096**2),
            },
            "temporal_patch_size": 2,
        }

    def tensors(self) -> dict[str, TensorInfo]:
        tensors = super().tensors()
        name = "visual.patch_embed.proj.weight"
        if stored := tensors.get(name):
            tensors[name] = replace(stored, dtype=stored.dtype + FIRST_FRAME)
        return tensors

    @property
    def output_width(self) -> int:
        return self.shape_of("mm.2.weight")[0]

    @property
    def _merge(self) -> int:
        return self.metadata.get("spatial_merge_size", 2)


PROJECTORS: dict[str, type[Projector]] = {
    kind.name: kind for kind in (Idefics3Projector, Gemma3Projector, Gemma4Projector, Qwen35Projector)
}


def _with_up_and_down_swapped(name: str) -> str:
    return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
