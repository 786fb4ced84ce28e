"""Keys that the chosen DeepSpeed release does not have, or has under another name."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.arguments import READ
from zero3_shim.validate.config import CLIPPING, GATHER_ON_SAVE, MICRO_BATCH, OFFLOAD_OPTIMIZER, ZERO, Config
from zero3_shim.validate.edits import Delete, Edit, Rename
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.schema import Key, releases
from zero3_shim.validate.values import ABSENT, AUTO, KeyPath, as_boolean, closest, dotted

_Kind = Literal["unknown", "misplaced", "too new", "removed"]
_OTHER_NAMES = {"max_grad_norm": CLIPPING, "per_device_train_batch_size": MICRO_BATCH, "zero_stage": f"{ZERO}.stage"}
_OPTIMIZER_PARAMS = ("lr", "betas", "eps", "weight_decay", "momentum", "torch_adam", "adam_w_mode")
_REPLACED: dict[KeyPath, str] = {("aio", "thread_count"): "intra_op_parallelism"}


class _Stray(NamedTuple):
    path: KeyPath
    value: Any
    kind: _Kind
    refused: bool
    home: str | None  # where a misplaced key belongs


def known_keys(config: Config) -> Iterator[tuple[KeyPath, Any, Key]]:
    return ((path, value, key) for path, value, key in _visit(config, config.values, ()) if key and not key.refused)


def _visit(config: Config, block: Mapping[str, Any], parent: KeyPath) -> Iterator[tuple[KeyPath, Any, Key | None]]:
    """Every key of every block whose keys DeepSpeed spells out."""
    keys = config.schema.keys
    for name, value in block.items():
        key = keys.get((*parent, name))
        if key or not keys.get(parent, Key()).open:
            yield (*parent, name), value, key
        if key and key.type == "object" and isinstance(value, Mapping):
            yield from _visit(config, value, (*parent, name))


def _strays(config: Config, wanted: _Kind) -> Iterator[_Stray]:
    schema = config.schema
    for path, value, key in _visit(config, config.values, ()):
        if key and not key.refused:
            continue
        # A model drops every "auto" before it looks for unknown keys.
        refused = bool(key) or (schema.keys.get(path[:-1], Key()).strict and value != AUTO)
        name = "" if "." in path[-1] else ".".join(path)
        home = None
        kind: _Kind
        if key or schema.removed("keys", name):
            kind = "removed"
        elif schema.added("keys", name):
            kind = "too new"
        else:
            home = _home(config, path)
            kind = "misplaced" if home else "unknown"
        is_comment = path[-1].startswith(("_", "#", "//", "$")) or path[-1] == "comment"
        if kind == wanted and (refused or not is_comment):
            yield _Stray(path, value, kind, refused, home)


def _home(config: Config, path: KeyPath) -> str | None:
    name = path[-1]
    if path[0] == "scheduler" and any(name in signature.accepted for signature in config.schema.signatures.values()):
        return "scheduler.params"
    if name in _OPTIMIZER_PARAMS and path[:-1] in ((), ("optimizer",)):
        return "optimizer.params"
    homes = config.schema.homes.get(name, [])
    if len(homes) > 3 or not homes:  # such as "enabled", which says nothing of where it belongs
        return None
    return " or ".join(dotted(home) or "the top level" for home in homes)


def _report(config: Config, stray: _Stray, fact: str, fix: str, edit: Edit | None = None) -> Problem:
    """A key is an error only where it is refused, and only when the release is one whose keys are known."""
    if not config.schema.exact and stray.kind != "removed":
        message = f"{fact}, as far as the releases that this validator knows can tell"
        return Problem(stray.path, message, fix, severity=WARNING)
    effect = "refuses the config" if stray.refused else "ignores it"
    return Problem(stray.path, f"{fact}, so DeepSpeed {effect}", fix, edit, severity=None if stray.refused else WARNING)


@rule(
    ERROR,
    Example({f"{ZERO}.overlap_com": True}),
    {f"{ZERO}.overlap_com": ABSENT, f"{ZERO}.overlap_comm": True},
    symptom="Extra inputs are not permitted",
)
def unknown_key(config: Config) -> Iterator[Problem]:
    """No DeepSpeed release has this key.

    Some blocks refuse it, such as `zero_optimization`, and from 0.17.1 `fp16` and `bf16`. The top level and the others
    ignore it, which is a warning; there, a key that starts with `_`, `#`, `//` or `$` is taken for a comment.
    """
    for stray in _strays(config, "unknown"):
        parent, name = stray.path[:-1], stray.path[-1]
        edit = None
        if name in _OTHER_NAMES:
            fix = f"DeepSpeed calls it {_OTHER_NAMES[name]}."
        elif "." in name and config.knows(dotted(stray.path)):
            fix = "Write it as nested blocks: a dot in a key has no meaning."
        elif name in READ:
            fix = "Set it in TrainingArguments, and delete it here."
        elif stray.path in (("fp16", "opt_level"), ("bf16", "opt_level")):
            fix, edit = "Delete it: it belongs to Apex, and never had an effect here.", Delete()
        elif guess := closest(name.strip(), config.schema.children(parent)):
            fix = f'Did you mean "{guess}"?'
        elif (guess := closest(name, config.schema.homes, 0.85)) and (home := _home(config, (*parent, guess))):
            fix = f'Did you mean "{guess}", in {home}?'
        else:
            fix = "Delete it, unless your own code reads it." if not stray.refused else "Delete it."
        yield _report(config, stray, f"{dotted(stray.path)} is not a DeepSpeed key", fix, edit)


@rule(
    ERROR,
    Example({"bf16.enabled": True, "bf16.loss_scale": 0}, "deepspeed"),
    {"bf16.loss_scale": ABSENT},
    symptom="Extra inputs are not permitted",
)
def misplaced_key(config: Config) -> Iterator[Problem]:
    """A real key is in the wrong block.

    Where the block ignores unknown keys this is a warning, but the setting is lost: `offload_optimizer` at the top
    level offloads nothing, and `lr` beside `params` trains at 1e-3.
    """
    for stray in _strays(config, "misplaced"):
        fact = f"{stray.path[-1]} belongs in {stray.home}, not in {dotted(stray.path[:-1]) or 'the top level'}"
        if stray.path[0] in ("bf16", "bfloat16") and stray.home == "fp16":
            yield _report(config, stray, fact, "Delete it: bf16 has no loss scaling or other fp16 settings.", Delete())
        else:
            yield _report(config, stray, fact, f"Move it to {stray.home}.")


@rule(
    ERROR,
    Example({f"{ZERO}.leaf_module": {"names": []}}, deepspeed="0.14.2"),
    {f"{ZERO}.leaf_module": ABSENT},
    symptom="extra fields not permitted",
)
def key_too_new(config: Config) -> Iterator[Problem]:
    """The key arrived in a later DeepSpeed release.

    Where its block ignores unknown keys, this is a warning.
    """
    for stray in _strays(config, "too new"):
        release = config.schema.added("keys", dotted(stray.path))
        fact = f"{dotted(stray.path)} needs DeepSpeed {release} and this is {config.job.deepspeed}"
        yield _report(config, stray, fact, f"Upgrade DeepSpeed to {release} or later, or delete the key.")


@rule(ERROR, Example({"amp.enabled": False}), {"amp": ABSENT}, symptom="has been removed")
def removed_key(config: Config) -> Iterator[Problem]:
    """The key is gone from this DeepSpeed release.

    Removed features are refused even when they are switched off. Where the key is only ignored, this is a warning.
    """
    for stray in _strays(config, "removed"):
        release = config.schema.removed("keys", dotted(stray.path))
        fact = f"{dotted(stray.path)} was removed in {release}"
        new = _REPLACED.get(stray.path)
        switch = stray.value.get("enabled") if isinstance(stray.value, Mapping) else stray.value
        if new and not config.has((*stray.path[:-1], new)):
            yield _report(config, stray, fact, f'Write "{new}" instead.', Rename(new))
        elif switch is False or stray.value in ({}, None):
            yield _report(config, stray, fact, "Delete it: it is switched off in any case.", Delete())
        else:
            yield _report(config, stray, fact, f"Delete it, or stay on a DeepSpeed before {release}.")


@rule(WARNING, Example({f"{ZERO}.cpu_offload_use_pin_memory": True}), {f"{ZERO}.cpu_offload_use_pin_memory": ABSENT})
def deprecated_key(config: Config) -> Iterator[Problem]:
    """The key is an old spelling, or no longer has any effect."""
    if isinstance(config.get(ZERO), bool) and config.job.frontend == "deepspeed":
        fix = f'Write {{"stage": {config.stage}}}, or the stage that you mean.'
        yield Problem(ZERO, f"a boolean here is deprecated, and means ZeRO stage {config.stage}", fix)
    for path, value, key in known_keys(config):
        if not key.deprecated:
            continue
        edit: Edit | None = None
        if key.same_as is None:
            fix = 'Delete it; "pin_memory" goes in the offload block.' if "pin_memory" in path[-1] else "Delete it."
            edit = Delete() if "pin_memory" in path[-1] and not value else None
        elif config.schema.keys[(*path[:-1], key.same_as)].type == "object":
            on = as_boolean(value)
            fix, edit = (f'Write "{key.same_as}": {{"device": "cpu"}}.', None) if on else ("Delete it.", Delete())
        else:
            new = f"stage3_{key.same_as}" if path[-1].startswith("stage3_") else key.same_as
            taken = any(config.has((*path[:-1], name)) for name in (new, key.same_as))
            fix, edit = f'Write "{new}" instead.', None if taken else Rename(new)
        yield Problem(path, f"{dotted(path)} is deprecated{'' if key.same_as else ', and has no effect'}", fix, edit)


@rule(
    ERROR,
    Example({f"{OFFLOAD_OPTIMIZER}.device": "cpu", f"{ZERO}.cpu_offload": True}),
    {f"{ZERO}.cpu_offload": ABSENT},
    symptom="Cannot provide deprecated parameter",
)
def two_spellings(config: Config) -> Iterator[Problem]:
    """One setting is given under two of its names, such as `stage3_max_live_parameters` and `max_live_parameters`."""
    seen: dict[KeyPath, tuple[str, Any]] = {}
    for path, value, key in known_keys(config):
        filled = config.job.frontend != "deepspeed" and path[-1].startswith("stage3_")
        if value == AUTO and not filled:
            continue
        first, first_value = seen.setdefault((*path[:-1], key.same_as or path[-1]), (path[-1], value))
        if first != path[-1]:
            spare = first_value == value and dotted(path) != GATHER_ON_SAVE
            message = f"{first} and {path[-1]} are one setting, so DeepSpeed refuses the config"
            yield Problem(path, message, "Keep one of the two.", Delete() if spare else None)


@rule(NOTE, Example({}, deepspeed="99.0.0"), {}, passing_with={"deepspeed": None})
def unknown_release(config: Config) -> Iterator[Problem]:
    """The DeepSpeed release is not one that the validator has read.

    It is checked as the nearest one that has been, and keys and values that it may have added are not errors.
    """
    if not config.schema.exact:
        release, newest = config.job.deepspeed, releases()[-1]
        nearest = max(known for known in releases() if known <= config.schema.release)
        relation = "newer than any release" if release > newest else "not a release"
        yield Problem(
            (),
            f"DeepSpeed {release} is {relation} that this validator knows, so it was checked as {nearest}",
            "Upgrade zero3-shim." if release > newest else f"Use a release from {releases()[0]} to {newest}.",
        )
