"""A checkpoint's tensors under the names that a model gives them, read one at a time."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from zero3_shim.compat import partitions, pretrained
from zero3_shim.compat.modules import is_partitioned
from zero3_shim.loading.shards import same_values

Reader = Callable[[], torch.Tensor]


def read_lazily(files: Iterable[str]) -> dict[str, Reader]:
    from transformers.modeling_utils import load_state_dict

    readers: dict[str, Reader] = {}
    read_pickle = functools.lru_cache(maxsize=1)(load_state_dict)
    for file in dict.fromkeys(files):
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as opened:
                readers |= {key: functools.partial(_read, file, key) for key in opened.keys()}  # noqa: SIM118
        else:
            readers |= {key: functools.partial(lambda f, k: read_pickle(f)[k], file, key) for key in read_pickle(file)}
    return readers


def _read(file: str, key: str) -> torch.Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def files_on_disk(model: Any) -> list[str]:
    """The safetensors files that `model` says it came from, if they are on this machine. Downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    name = str(model.config.name_or_path or "")
    for file in ("model.safetensors", "model.safetensors.index.json") if name else ():
        try:
            revision = pretrained.revision_of(model)
            found = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file, revision=revision)
        except ValueError:  # neither a folder nor a hub name
            return []
        if isinstance(found, str | Path) and (path := Path(found)).is_file():
            names = set(json.loads(path.read_bytes())["weight_map"].values()) if path.suffix == ".json" else {file}
            return [str(path.with_name(each)) for each in sorted(names) if path.with_name(each).is_file()]
    return []


def sources(model: nn.Module, readers: Mapping[str, Reader]) -> list[tuple[str, torch.Tensor, list[Reader]]]:
    """Each tensor of `model` that the checkpoint holds unconverted: its name, itself, and its readers.

    A tied weight may have several readers.
    """
    tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    by_tensor: dict[int, list[tuple[str, Reader]]] = defaultdict(list)
    for key, reader in readers.items():
        name, converted = pretrained.name_in_model(model, key, tensors)
        if name and not converted:
            by_tensor[id(tensors[name])].append((name, reader))
    return [(found[0][0], tensors[found[0][0]], [reader for _, reader in found]) for found in by_tensor.values()]


def converted_names(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """The tensors of `model` that a weight conversion makes from these keys."""
    names = model.state_dict(keep_vars=True)
    places = (pretrained.name_in_model(model, key, names) for key in keys)
    return {name for name, converted in places if name and converted}


def holds(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether this rank's part of `tensor` is `saved`, but for the rounding of its type."""
    if partitions.whole_shape(tensor) != saved.shape:
        return False
    where, piece = local_piece(tensor)
    return same_values(piece, saved.flatten()[where].to(piece))


def local_piece(tensor: torch.Tensor) -> tuple[slice, torch.Tensor]:
    """The flat run of values that this rank holds in memory, unquantised, and where it lies."""
    if not is_partitioned(tensor):
        return slice(None), tensor.detach().flatten()
    if partitions.is_on_nvme(tensor) or partitions.is_quantized(tensor):
        return slice(0), torch.empty(0)
    where = partitions.shard_range(tensor)
    return where, partitions.shard_of(tensor).detach()[: where.stop - where.start]
