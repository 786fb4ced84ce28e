"""The `gathering` fix: puts a partitioned model under the runtime, if its engine is of a kind that the runtime knows.

Symptoms: a slow step; `'weight' must be 2-D` in a teacher; an empty `lm_head.weight` in a fused loss; a
`state_dict()`, merge or initialiser that silently acts on empty tensors; LoRA crashing in a leaf or a checkpoint; a
hang when ranks run different modules.
Cause: ZeRO-3 gathers a weight only inside its owner's forward under an engine, one module at a time and again for each
pass, and pairs collectives between ranks by order alone. All versions.
"""

import functools
from collections.abc import Iterator

import torch
from torch import nn

from zero3_shim.compat.conventions import unknown_setup
from zero3_shim.compat.modules import partitioned_parameters
from zero3_shim.compat.pretrained import announced_config
from zero3_shim.plans import Change, Moment, Target, refusal
from zero3_shim.runtime import collectives
from zero3_shim.runtime.context import context
from zero3_shim.runtime.engine import EngineLink
from zero3_shim.runtime.model import Options, ShardedModel, sharded_models_in
from zero3_shim.runtime.param import sharded_param_of

OPTIONS = {
    "rank_guard": "ranks agree on each gather and reduction, so they may run different modules",
    "weight_cache": "unchanged weights stay whole between passes, as far as there is room",
}


def plan(target: Target) -> Iterator[Change]:
    if target.moment is Moment.ENGINE_STARTING:
        yield from _refuse_torchscript(target.model)
        return
    params, models = partitioned_parameters(target.model), sharded_models_in(target.model)
    engines = [model.link.engine for model in models if model.link is not None]
    if target.engine is None:
        done = bool(engines) or (len(models) == 1 and all(map(sharded_param_of, params)))
    else:
        done = target.engine in engines
    if done or not params:
        return
    if reason := unknown_setup(params, target.engine):
        yield Change("", f"left to DeepSpeed, as are the fixes that build on it: {reason}", stands_aside=True)
        return
    options = {name: name not in target.skip for name in OPTIONS}
    action = "weights are gathered in groups, wherever they are read or written"
    yield Change("", action, functools.partial(_take_over, target, Options(**options)))
    yield from (Change("", OPTIONS[name], option=name) for name, enabled in options.items() if enabled)


def _refuse_torchscript(model: nn.Module) -> Iterator[Change]:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            message = (
                f"zero3_shim: {name or 'the model'} is a TorchScript module with weights, which ZeRO-3 cannot gather "
                "for it. Use the module without torch.jit.script or torch.jit.trace."
            )
            yield refusal(name, RuntimeError(message))


def before_engine(module: nn.Module) -> None:
    """A rank that is still using the model needs the others' shards, which the engine is about to move."""
    if models := sharded_models_in(module):
        arrived = torch.ones((), device=models[0].device)
        torch.distributed.all_reduce(arrived)
        arrived.item()
    hand_back(module)


def after_engine(module: nn.Module) -> None:
    if models := sharded_models_in(module):
        collectives.coordinator().align_counts(models[0].device)


def hand_back(module: nn.Module) -> None:
    """An engine must start on parameters as DeepSpeed made them, and with the memory that it would have had."""
    for model in sharded_models_in(module):
        model.remove()
    for model in context.models:
        model.cache.stop_borrowing()
        model.cache.finish_pass()


def _take_over(target: Target, options: Options) -> None:
    hand_back(target.model)
    if target.engine is None:
        ShardedModel(target.model, announced_config() or {}, options)
    else:
        EngineLink(target.engine, options)
