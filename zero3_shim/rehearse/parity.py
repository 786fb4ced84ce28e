"""Trains batches in plain PyTorch, and compares another run with what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

Batch = Mapping[str, Any]
# batches[micro-batch][rank]; each run of `accumulation` micro-batches makes one optimizer step.
Batches = Sequence[Sequence[Batch]]
LossFunction = Callable[[Any, Batch], torch.Tensor]


@dataclass
class Outcome:
    """The mean loss over ranks of each micro-batch, and whole fp32 weights by name before and after training."""

    losses: list[float] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    initial: dict[str, torch.Tensor] = field(default_factory=dict)


def model_loss(model: Any, batch: Batch) -> torch.Tensor:
    output = model(**batch)
    return output if isinstance(output, torch.Tensor) else output["loss"]


def to_device(batch: Batch, device: torch.device | str, dtype: torch.dtype) -> dict[str, Any]:
    """Move a batch as the Trainer does, which also casts floating-point inputs to the engine's type."""
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for name, value in batch.items()
    }


def train_plain(
    model: nn.Module,
    batches: Batches,
    optimizer: torch.optim.Optimizer | None = None,
    accumulation: int = 1,
    clipping: float = 0,
    loss_of: LossFunction = model_loss,
) -> Outcome:
    """Data parallelism in one process that plays every rank. A weight that no rank used gets a zero gradient."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    outcome = Outcome(initial=whole_weights(model))
    first = next(model.parameters())
    for index, by_rank in enumerate(batches, 1):
        losses = [loss_of(model, to_device(batch, first.device, first.dtype)) for batch in by_rank]
        (sum(losses) / len(losses) / accumulation).backward()  # type: ignore[union-attr]
        outcome.losses.append(sum(loss.item() for loss in losses) / len(losses))
        if index % accumulation == 0:
            if clipping:
                nn.utils.clip_grad_norm_(model.parameters(), clipping)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    outcome.weights = whole_weights(model)
    return outcome


def whole_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter, gathered by stock DeepSpeed where it is partitioned. All ranks must call it."""
    from deepspeed.runtime.zero import GatheredParameters

    weights = {}
    for name, param in model.named_parameters():
        with GatheredParameters([param]):
            weights[name] = param.detach().to("cpu", torch.float, copy=True)
    return weights


def differences(expected: Outcome, actual: Outcome, tolerance: float = 1e-3) -> list[str]:
    """Where `actual` departs from the plain run `expected`; empty if nowhere.

    A weight's error is measured against how far training moved it, so a weight that was left untrained shows however
    small the learning rate. A weight that hardly moved is measured against the others.
    """
    found = [
        f"loss {index} is {loss:.6g}, not {plain:.6g}"
        for index, (plain, loss) in enumerate(zip(expected.losses, actual.losses, strict=False), 1)
        if not abs(plain - loss) <= tolerance / 10 * max(abs(plain), 1)
    ]
    moved = {name: _rms(expected.weights[name] - start) for name, start in expected.initial.items()}
    floor = max(moved.values(), default=0) / 100
    found += [f"{name} is unexpected" for name in actual.weights.keys() - expected.weights.keys()]
    for name, plain in expected.weights.items():
        if name not in actual.weights:
            found.append(f"{name} is missing")
        elif actual.weights[name].shape != plain.shape:
            found.append(f"{name} has shape {tuple(actual.weights[name].shape)}, not {tuple(plain.shape)}")
        else:
            error = _rms(actual.weights[name] - plain)
            if not error <= tolerance * (max(moved.get(name, 0), floor) + _rms(plain) / 100):
                found.append(f"{name} is off by {error:.3g}; training moved it by {moved.get(name, 0):.3g}")
    return found


def _rms(tensor: torch.Tensor) -> float:
    return tensor.double().square().mean().sqrt().item() if tensor.numel() else 0.0
