"""The run in plain PyTorch, which the others must match. One process on the CPU plays every rank."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from zero3_shim.rehearse.job import MOMENTUM, Job, loaded_state, measured_from_zero
from zero3_shim.rehearse.parity import Batch, Outcome, differences, train_plain
from zero3_shim.rehearse.subject import first_line


@dataclass
class Reference:
    """What each stage gave, or why it failed. A stage in neither does not apply to the model."""

    learning_rate: float
    tolerance: float
    smallest_matrix: int
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    drawn: frozenset[str] = frozenset()  # weights that loading leaves random, which the other runs are given


def caveats(job: Job, reference: Reference) -> list[str]:
    if reference.tolerance == job.tolerance:
        return []
    share = f"{reference.tolerance:.1%}" if reference.tolerance < 1 else "the whole"
    return [f"rounding sways this small model so much that errors under {share} of a weight's update do not show"]


class _MasterSGD(torch.optim.SGD):
    """Updates fp32 copies of the weights, as DeepSpeed does."""

    def __init__(self, model: nn.Module, lr: float) -> None:
        self.pairs = [(p, p.detach().float().clone()) for p in model.parameters() if p.requires_grad]
        super().__init__([master for _, master in self.pairs], lr=lr, momentum=MOMENTUM)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for param, master in self.pairs:
            master.grad = torch.zeros_like(master) if param.grad is None else param.grad.float()
            param.grad = None
        super().step()
        for param, master in self.pairs:
            param.copy_(master)


def run_plain(job: Job, stages: Sequence[str]) -> Reference:
    """Raises if the model does not load or train."""
    model = _cast(job, job.load())
    loaded = loaded_state(model)
    model = job.prepare(model)
    smallest = min((param.numel() for param in model.parameters() if param.ndim > 1 and param.numel()), default=1)
    reference = Reference(*_rate_and_tolerance(job), smallest, {"load": loaded})
    again = loaded.weights if job.factory else loaded_state(job.load(seed=1)).weights
    reference.drawn = frozenset(name for name in again if job.factory or not again[name].equal(loaded.weights[name]))
    optimizer = _MasterSGD(model, reference.learning_rate)

    last_step = range(job.micro_batches - job.settings.accumulation, job.micro_batches)
    start = _train(job, model, optimizer, range(last_step.start))
    checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict(), optimizer.param_groups[0]["params"]))
    end = _train(job, model, optimizer, last_step)
    trained = reference.outcomes["train"] = Outcome(start.losses + end.losses, end.weights, start.initial)
    if not all(weight.isfinite().all() for weight in trained.weights.values()):
        raise ValueError("training gives weights that are not finite")

    def evaluate() -> Outcome:
        with torch.no_grad():
            losses = [[job.loss(model.eval(), i, rank, "cpu").item() for rank in range(job.ranks)] for i in range(2)]
        return Outcome([sum(by_rank) / job.ranks for by_rank in losses])

    def generate() -> Outcome:
        by_rank = [job.generate(model, rank, "cpu") for rank in range(job.ranks)]
        return measured_from_zero({name: logits for each in by_rank for name, logits in each.items()})

    def save() -> Outcome:
        (folder := job.folder / "plain").mkdir(exist_ok=True)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)
        else:
            safetensors.torch.save_model(model, str(folder / "model.safetensors"))
        weights = job.reload(folder)
        return Outcome(weights=weights, initial={k: v for k, v in trained.initial.items() if k in weights})

    def resume() -> Outcome:
        fresh = _fresh(job)
        fresh.load_state_dict(checkpoint[0])
        resumed = _MasterSGD(fresh, reference.learning_rate)
        resumed.load_state_dict(checkpoint[1])
        for (_, master), saved in zip(resumed.pairs, checkpoint[2], strict=True):
            master.copy_(saved)
        return replace(_train(job, fresh, resumed, last_step), initial=trained.initial)

    later: dict[str, Callable[[], Outcome]] = {"evaluate": evaluate, "save": save, "resume": resume}
    if getattr(model, "can_generate", bool)():
        later["generate"] = generate
    for stage in (stage for stage in stages if stage in later):
        try:
            reference.outcomes[stage] = later[stage]()
        except Exception as error:
            reference.errors[stage] = f"{type(error).__name__}: {first_line(error)}"
    return reference


def _cast(job: Job, model: nn.Module) -> nn.Module:
    """The engine gives a factory's weights its type."""
    for param in model.parameters() if job.factory else ():
        param.data = param.data.to(job.dtype) if param.is_floating_point() else param.data
    return model


def _train(job: Job, model: nn.Module, optimizer: _MasterSGD, indices: range) -> Outcome:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return job.loss(model, batch["index"], batch["rank"], "cpu")

    batches = [[{"index": index, "rank": rank} for rank in range(job.ranks)] for index in indices]
    return train_plain(model, batches, optimizer, job.settings.accumulation, job.settings.clipping, loss)


def _fresh(job: Job) -> nn.Module:
    return job.prepare(_cast(job, job.load()))


def _rate_and_tolerance(job: Job) -> tuple[float, float]:
    """A sharp model blows rounding up into a difference, as two plain runs that start one rounding apart show.

    A shorter step calms it. In 16 bits that would be rounded away, so there, and failing that, the tolerance widens.
    """

    def trained(rate: float, rounding: float) -> Outcome:
        model = _fresh(job)
        for param in (param for param in model.parameters() if param.requires_grad):
            param.data = (param.data.float() * (1 + rounding * torch.randn(param.shape))).to(param.dtype)
        return _train(job, model, _MasterSGD(model, rate), range(job.micro_batches))

    longest, tolerance = _rate_clear_of_rounding(job), job.tolerance
    for rate in (longest, longest / 4, longest / 16) if job.dtype == torch.float else (longest,):
        twins = trained(rate, 0), trained(rate, max(torch.finfo(job.dtype).eps / 8, 2e-7))
        if not differences(*twins, tolerance / 3):
            return rate, tolerance
    while differences(*twins, tolerance / 3) and tolerance < 10:
        tolerance *= 2
    return rate, tolerance


def _rate_clear_of_rounding(job: Job) -> float:
    """One step moves the weights by a small, fixed share of their size."""
    model = _fresh(job)
    params = [param for param in model.parameters() if param.requires_grad]
    for rank in range(job.ranks):
        (job.loss(model, 0, rank, "cpu") / job.ranks).backward()
    gradient = _norm([param.grad for param in params if param.grad is not None])
    share = 0.002 if job.dtype == torch.float else 0.01
    step = share * _norm([param for param in params if param.ndim > 1] or params)
    return step / max(min(gradient, job.settings.clipping or gradient), 1e-6)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return sum(tensor.detach().double().square().sum().item() for tensor in tensors) ** 0.5
