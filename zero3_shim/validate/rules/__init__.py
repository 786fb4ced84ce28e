"""Every rule, by topic, in the order of the rules page."""

from zero3_shim.validate.rule import Rule
from zero3_shim.validate.rules import (
    accelerate,
    auto,
    batch,
    keys,
    nvme,
    offload,
    offload_faults,
    offload_variants,
    optimizer,
    scheduler,
    syntax,
    trainer,
    types,
    zero,
)

_TOPICS = [offload, offload_faults, nvme, offload_variants, zero, batch, optimizer, scheduler, trainer]
_TOPICS += [auto, keys, types, syntax, accelerate]
RULES = {rule.code: rule for topic in _TOPICS for rule in vars(topic).values() if isinstance(rule, Rule)}
