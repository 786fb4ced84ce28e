"""Makes the smallest copy of a model that has its structure and trains in plain PyTorch."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from zero3_shim.rehearse import layers, media, sizes
from zero3_shim.rehearse.inputs import Inputs, find_inputs, loss_of
from zero3_shim.rehearse.subject import CannotRehearse, Subject, first_line

MAX_PARAMETERS = 60_000_000
_FIRST_LAYERS = (2, 4, 6, 8, 12, 16, 24)


@dataclass(frozen=True)
class Miniature:
    inputs: Inputs
    parameters: int
    notes: list[str]


def shrink(subject: Subject, folder: Path) -> Miniature:
    """Save a small model with random weights in `folder`. It runs a backward pass: see `ranks.run_alone`."""
    errors: list[Exception] = []
    text_only = None
    for values in _candidates(subject, errors):
        try:
            model = _build(subject, values)
            inputs = find_inputs(model, subject.task)
            loss_of(model, inputs.batch(0, 0)).backward()
        except Exception as error:
            errors.append(error)
            continue
        if inputs.media or subject.task not in ("image-text", "seq2seq") or not media.takes_media(model):
            return _save(model, inputs, folder)
        if text_only:
            break
        text_only = model, inputs
    if text_only:
        return _save(*text_only, folder)
    raise CannotRehearse(f"no small copy trains in plain PyTorch: {first_line(errors[0])}") from errors[0]


def _candidates(subject: Subject, errors: list[Exception]) -> Iterator[sizes.Node]:
    """Configs from the smallest on; each later one leaves alone something that a model may tie to other fields."""
    seen = []
    for keep in ("", "images", "mlp", "depth", "vocabulary", "width"):
        values = copy.deepcopy(subject.config.to_dict())
        values.pop("quantization_config", None)
        sizes.without_dropout(values)
        sizes.fewer_experts(values)
        if keep != "width":
            sizes.narrow(values, keep_mlp_ratio=keep == "mlp")
        if keep != "vocabulary":
            sizes.smaller_vocabulary(values)
        if keep != "images":
            sizes.smaller_media(values)
        if "classification" in subject.task and values.get("pad_token_id") is None:
            values["pad_token_id"] = 0
        if values.get("is_encoder_decoder") and values.get("decoder_start_token_id") is None:
            values["decoder_start_token_id"] = 0  # it may be in the generation config, which is not read
        if values in seen and keep != "depth":
            continue
        seen.append(copy.deepcopy(values))
        try:
            yield values if keep == "depth" else _shallowest(subject, values)
        except Exception as error:
            errors.append(error)


def _shallowest(subject: Subject, values: sizes.Node) -> sizes.Node:
    """Configs also place layers by periods and thresholds, so the modules themselves say when every kind is there."""
    whole = layers.structure(_skeleton(subject, values))
    for first in _FIRST_LAYERS:
        shallow = copy.deepcopy(values)
        layers.shallower(shallow, first)
        try:
            if layers.structure(_skeleton(subject, shallow)) >= whole:
                return shallow
        except Exception:  # a depth that this config does not allow
            continue
    return values


def _config(subject: Subject, values: sizes.Node) -> Any:
    config_class = type(subject.config)
    # Sizes that the config derives from the others are in its dictionary too, and would override the new ones.
    fields = inspect.signature(config_class.__init__).parameters
    given = {key: value for key, value in values.items() if key in fields or not re.search("dim$|_size$", key)}
    config = config_class.from_dict(copy.deepcopy(given))
    for key in values.keys() - given.keys() - vars(config).keys():
        with contextlib.suppress(AttributeError):  # a property
            setattr(config, key, values[key])
    for node in (config, *(value for value in vars(config).values() if hasattr(value, "to_dict"))):
        setattr(node, "dtype" if "dtype" in vars(node) else "torch_dtype", torch.float)
    return config


def _skeleton(subject: Subject, values: sizes.Node) -> nn.Module:
    try:
        with torch.device("meta"):
            return subject.model_class(_config(subject, values))
    except (NotImplementedError, RuntimeError):  # its constructor reads a tensor
        with init_empty_weights(False):
            return subject.model_class(_config(subject, values))


def _build(subject: Subject, values: sizes.Node) -> nn.Module:
    count = sum(param.numel() for param in _skeleton(subject, values).parameters())
    if count > MAX_PARAMETERS:
        raise CannotRehearse(f"it still has {count / 1e6:.0f} million parameters")
    torch.manual_seed(0)
    model = subject.model_class(_config(subject, values))
    # Weights that start at a constant would hide a fault in loading them, and gates at zero would stop gradients.
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.where(param.abs() < 1e4, 0) + torch.randn_like(param) / 50
    return model.train()


def _save(model: Any, inputs: Inputs, folder: Path) -> Miniature:
    try:
        model.save_pretrained(folder)
    except Exception as error:
        raise CannotRehearse(f"a small copy cannot be saved in plain PyTorch: {first_line(error)}") from error
    idle = [
        name
        for name, tower in model.named_modules()
        if name and hasattr(tower, "save_pretrained") and all(param.grad is None for param in tower.parameters())
    ]
    outermost = [name for name in idle if not any(name.startswith(f"{other}.") for other in idle)]
    notes = [f"no batch reaches {', '.join(outermost)}"] if outermost else []
    if not notes and not inputs.media and inputs.task == "image-text":
        notes = ["no batch has an image"]
    return Miniature(inputs, sum(param.numel() for param in model.parameters()), notes)
