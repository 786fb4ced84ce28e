"""A config for a bare model type. Many defaults leave out, or contradict, what every checkpoint's config sets."""

from typing import Any

from zero3_shim.rehearse.sizes import Node, nodes

# For any architecture that has the field and leaves it at None.
_UNSET = {
    "vocab_size": 1000,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "image_token_index": 999,
    "image_token_id": 999,
    "attn_layer_indices": [1],
    "vocabulary_map": {"<image>": 321, "<|extra_200|>": 322},
}
_HALF_ROTARY = {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
_BY_MODEL_TYPE: dict[str, Node] = {
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "esm": {"pad_token_id": 1, "mask_token_id": 3},
    "glm46v": _HALF_ROTARY,
    "glm4v": _HALF_ROTARY,
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glmga": _HALF_ROTARY,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
    "qwen4_exp": {"text_config": _INDEXER | {"indexer_compress_ratio": 4}},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_shape": [4, 3]},
    "step3p7": {"text_config": {"sliding_window": 512}},
}


def default_config(model_type: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type)
    values = config.to_dict()
    for node in nodes(values):
        node |= {key: value for key, value in _unset(node).items() if key in node and node[key] is None}
        _fit_tower(node)
    _merge(values, _BY_MODEL_TYPE.get(model_type, {}))
    return type(config).from_dict(values)


def _unset(node: Node) -> Node:
    hidden, heads, depth = (node.get(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    if not all(type(size) is int and size for size in (hidden, heads, depth)):
        return _UNSET
    derived = {"head_dim": hidden // heads, "num_key_value_heads": heads}  # type: ignore[operator]
    return _UNSET | derived | {"mlp_layer_types": ["dense"] + ["sparse"] * (depth - 1)}  # type: ignore[operator]


def _fit_tower(node: Node) -> None:
    """The default vision tower is often another model's: its output or its grid of patches does not fit."""
    vision, text = node.get("vision_config"), node.get("text_config")
    if not vision or not text or "hidden_size" not in text:
        return
    if "out_hidden_size" in vision:
        vision["out_hidden_size"] = text["hidden_size"]
    elif "embed_dim" in vision and "mlp_ratio" in vision:
        vision["hidden_size"] = text["hidden_size"]
    size, patch = vision.get("image_size"), vision.get("patch_size")
    pools = any(
        key in node for key in ("mm_tokens_per_image", "scale_factor", "downsample_factor", "vision_feature_layer")
    )
    if pools and type(size) is int and type(patch) is int and size // patch % 8:
        vision["image_size"] = 16 * patch


def _merge(values: Node, changes: Node) -> None:
    for key, change in changes.items():
        if isinstance(change, dict) and isinstance(values.get(key), dict):
            _merge(values[key], change)
        else:
            values[key] = change
