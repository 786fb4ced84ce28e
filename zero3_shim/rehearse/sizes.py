"""Makes the widths, experts, vocabulary and images of a config small. Works on its dictionary, nested configs included.

Configs share no schema, so fields are known by the words in their names. The size of an attention head is kept, and
with it every rotary and latent dimension; heads become fewer.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]

VOCABULARY = 384
FIRST_SPECIAL_TOKEN = 320  # large token ids move here, and batches draw their text from below
_EXPERTS = 8
_MLP_WIDTH = 64
_PLAIN_HEAD = 32

_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim", "hidden_dim", "d_latents")
_HEADS = re.compile(r"(^|_)(heads|n_head)($|_per_layer)")
_GROUPS = re.compile(r"key_value_heads|kv_heads|query_groups|attention_num_groups|linear_num_key_heads")
_OTHER_HEADS = re.compile(f"{_GROUPS.pattern}|mamba|linear|index|resampler")
_STATE_GROUPS = re.compile(r"(^|_)n_?groups$")
_MLP = re.compile(r"intermediate|ffn|(^|_)d?_?ff$|mlp_dim|feed_forward_size|[dn]_inner|expert_dim|moe_hidden_size")
_WIDTH = re.compile(r"hidden|(^|_)(dims?|width|channels?)$|(embedding|embed|projection|proj|output|input)_size|d_ssm")
_NOT_WIDTH = re.compile(
    r"head_?dim|dim_head|rotary|rope|layers|position|patch_dim|feature|kv_channels|num_channels|axial"
)
_EXPERT_COUNT = re.compile(r"(num|n)_(\w+_)?experts$|zero_expert_num")
_TOP_K = re.compile(r"num_experts_per|moe_top_?k|moe_k$|top_k_experts|num_selected_experts")
_TOKEN = re.compile(r"token_(ids?|index)$|^(im|image|point|seg|center)_\w*id$|^(bos|eos|pad|unk|mask)_index$")
_VOCABULARY = re.compile(r"vocab_size$|vocab_size_per_layer_input|vocab_size_base|group_vocab$")
_DROPOUT = re.compile(r"dropout|pdrop|drop_path|drop_rate|jitter")


def nodes(config: Node) -> Iterator[Node]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from nodes(value)


def _change(node: Node, names: re.Pattern[str], new: Callable[[int], int], unless: str = "$^") -> None:
    """Apply `new` to each whole number, alone or in a list, under a matching name."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        return new(value) if type(value) is int and value > 0 else value

    for key, value in node.items():
        if names.search(str(key)) and not re.search(unless, str(key)):
            node[key] = changed(value)


def _hidden_of(node: Node) -> int | None:
    names = ("embed_dim", *_HIDDEN) if "mlp_ratio" in node else _HIDDEN
    return next((node[key] for key in names if type(node.get(key)) is int and node[key] > 0), None)


def narrow(config: Node, keep_mlp_ratio: bool) -> None:
    """Equal widths stay equal and multiples stay multiples, within a config and between its towers."""
    units: dict[int, int] = {}
    for node in nodes(config):
        if hidden := _hidden_of(node):
            units[hidden] = math.lcm(units.get(hidden, math.gcd(hidden, 8)), 2 * (_head_size(node) or _PLAIN_HEAD))
    if small := {hidden: min(hidden, unit) for hidden, unit in units.items()}:
        _narrow(config, max(small), small, keep_mlp_ratio)


def _head_size(node: Node) -> int | None:
    """None unless the attention heads divide the hidden size between them."""
    hidden = _hidden_of(node) or 0
    counts = [n for key, n in node.items() if _HEADS.search(str(key)) and not _OTHER_HEADS.search(str(key))]
    count = next((n for n in counts if type(n) is int and n > 0), None)
    if not count or not hidden or hidden % count or node.get("head_dim") not in (None, hidden // count):
        return None
    return hidden // count


def _narrow(node: Node, inherited: int, small: dict[int, int], keep_mlp_ratio: bool) -> None:
    hidden = _hidden_of(node) or inherited

    def width(value: int) -> int:
        if value in small:
            return small[value]
        base = next((base for base in (hidden, *small) if value % base == 0), None)
        return value // base * small[base] if base else min(value, 128)

    def heads(count: int) -> int:
        scaled = count * small[hidden] / hidden
        return int(scaled) if scaled == int(scaled) > 1 else min(count, 2)

    query_counts = [count for key, count in node.items() if _HEADS.search(str(key)) and not _GROUPS.search(str(key))]
    _change(node, _HEADS, heads, unless=_GROUPS.pattern)
    _change(node, _GROUPS, lambda count: heads(count) if count in query_counts else 1)
    _change(node, _STATE_GROUPS, lambda count: 1, unless=r"^n_group$")
    _change(node, _MLP, width if keep_mlp_ratio else lambda value: min(value, _MLP_WIDTH), unless="layers|multiple")
    _change(node, _WIDTH, width, unless=f"{_NOT_WIDTH.pattern}|{_MLP.pattern}")
    _change(node, re.compile("|".join(f"^{name}$" for name in ("d_model", "n_embd", "d_latents"))), width)
    if "base_channels" in node:  # an image tokenizer, whose layers normalise in 32 groups
        node["base_channels"] = 32
    if node.get("mamba_d_ssm") and type(node.get("mamba_d_head")) is int:
        node["mamba_n_heads"] = node["mamba_d_ssm"] // node["mamba_d_head"]
    if node.get("axial_pos_embds_dim"):
        node["axial_pos_embds_dim"] = [small[hidden] // 2] * 2
    if node.get("coordinate_size"):  # four coordinates and two sides make up the hidden size
        node["coordinate_size"], node["shape_size"] = small[hidden] // 8, small[hidden] // 4
    for child in node.values():
        if isinstance(child, dict):
            _narrow(child, hidden, small, keep_mlp_ratio)


def fewer_experts(config: Node) -> None:
    """Enough experts stay that a short batch leaves some idle, and different ones on each rank."""
    for node in nodes(config):
        if any(_EXPERT_COUNT.search(str(key)) for key in node):
            _change(node, _EXPERT_COUNT, lambda count: min(count, _EXPERTS))
            _change(node, _TOP_K, lambda count: min(count, 2))
            _change(node, re.compile(r"^n_group$|^num_expert_groups?$"), lambda count: min(count, 2))
            _change(node, re.compile(r"^topk_group$"), lambda count: 1)


def smaller_vocabulary(config: Node) -> None:
    moved: dict[int, int] = {}

    def token(index: int) -> int:
        if index < FIRST_SPECIAL_TOKEN:
            return index
        return moved.setdefault(index, min(FIRST_SPECIAL_TOKEN + len(moved), VOCABULARY - 1))

    for node in nodes(config):
        _change(node, _VOCABULARY, lambda size: min(size, VOCABULARY))
        _change(node, _TOKEN, token)
        node |= {key: None for key in node if str(key).endswith("suppress_tokens")}


def smaller_media(config: Node) -> None:
    """Shorten sound. Divide each image's side by one factor, and counts of image tokens by its square."""
    for node in nodes(config):
        _change(node, re.compile("^(max_source_positions|latent_query_num|resolution)$"), lambda count: min(count, 64))
    towers = [n for n in nodes(config) if type(n.get("image_size")) is int and type(n.get("patch_size")) is int]
    sides = [tower["image_size"] // tower["patch_size"] for tower in towers]
    counts = re.compile(r"^(mm_tokens_per_image|image_seq_length|num_image_tokens)$")
    factors = [
        f for f in range(2, 33) if all(side % f == 0 and side // f >= 4 and side // f % 2 == 0 for side in sides)
    ]
    if not towers or not factors:
        return
    for tower, side in zip(towers, sides, strict=True):
        tower["image_size"] = side // factors[-1] * tower["patch_size"]
    for node in nodes(config):
        _change(node, counts, lambda count: max(count // factors[-1] ** 2, 1))
        _change(node, re.compile("^image_grid_pinpoints$"), lambda pixels: pixels // factors[-1])
        if "projector_patch_to_query_dict" in node:
            node["projector_patch_to_query_dict"] = {(sides[0] // factors[-1]) ** 2: 4}


def without_dropout(config: Node) -> None:
    """Devices draw different masks. LayerDrop stays: it is drawn on the CPU, and sends ranks down different paths."""
    for node in nodes(config):
        node |= {key: 0.0 for key, value in node.items() if _DROPOUT.search(str(key)) and type(value) is float}
