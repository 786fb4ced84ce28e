"""The TrainingArguments that rules read, and `--arg name=value`."""

from typing import Any

from zero3_shim.validate.values import as_boolean, as_number, closest

_KINDS = {
    "a whole number above 0": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "a number": (
        *("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm"),
        *("warmup_steps", "max_steps"),
    ),
    "true or false": ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval", "auto_find_batch_size"),
    "a name": ("optim", "lr_scheduler_type"),
}
READ = {name: kind for kind, names in _KINDS.items() for name in names}


def parse_argument(text: str) -> tuple[str, Any]:
    """Raises ValueError with a message for the user."""
    written_name, equals, written = text.partition("=")
    name, written = written_name.strip().lstrip("-").replace("-", "_"), written.strip().strip("\"'")
    if not equals or not name:
        raise ValueError(f"{text!r} is not name=value, as in learning_rate=2e-5")
    number = as_number(0 if name == "max_grad_norm" and written.lower() in ("none", "null") else written)
    readings = {
        "a whole number above 0": number if isinstance(number, int) and number > 0 else None,
        "a number": number,
        "true or false": as_boolean(written),
        "a name": written or None,
    }
    value = readings[READ[name]] if name in READ else written
    if value is None:
        raise ValueError(f"{name} takes {READ[name]}, not {written!r}")
    return name, value


def unread(name: str) -> str | None:
    """What to tell a user who gave an argument that no rule looks at."""
    if name in READ:
        return None
    guess = closest(name, READ, 0.85)
    return f"no rule reads --arg {name}" + (f"; did you mean {guess}?" if guess else "")
