"""Every rule, by topic, in the order of the rules page."""

from zero3_shim.lint.rule import Rule
from zero3_shim.lint.rules import (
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

_MODULES = {
    "Offload": offload,
    "Offload faults of particular releases": offload_faults,
    "NVMe": nvme,
    "Partial offload, SuperOffload, ZenFlow and Reflow": offload_variants,
    "Stage, saving and precision": zero,
    "Batch size": batch,
    "Optimizer": optimizer,
    "Scheduler": scheduler,
    "TrainingArguments": trainer,
    "Automatic values": auto,
    "Keys": keys,
    "Values": types,
    "Syntax": syntax,
    "accelerate's YAML": accelerate,
}
TOPICS = {
    title: [rule for rule in vars(module).values() if isinstance(rule, Rule)] for title, module in _MODULES.items()
}
RULES = {rule.code: rule for rules in TOPICS.values() for rule in rules}
