"""Runs the validator's command in this process."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from zero3_shim.validate import __main__ as command
from zero3_shim.validate.values import nest

ROOT = Path(__file__).parents[2]
BAD = Path(__file__).parent / "bad"
CURRENT = ["--deepspeed-version", "0.20.4", "--transformers-version", "5.27.1", "--accelerate-version", "1.16.0"]
SOUND = {
    "zero_optimization.stage": 3,
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": True,
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
PLAIN = {
    "gradient_clipping": 1.0,
    "gradient_accumulation_steps": 1,
    "train_micro_batch_size_per_gpu": 1,
    "optimizer.type": "AdamW",
    "optimizer.params.lr": 2e-5,
}


class Result(NamedTuple):
    status: int
    out: str
    err: str


def validate(*arguments):
    """Later options win, so a test may name another version."""
    out, err = io.StringIO(newline=""), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = command.main([*CURRENT, *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def findings(*arguments):
    return json.loads(validate("--format", "json", *arguments).out)["findings"]


def verdicts(*arguments):
    """(severity, code, path) of the errors and warnings."""
    return [(f["severity"], f["code"], f["path"]) for f in findings(*arguments) if f["severity"] != "note"]


def config_text(settings=None):
    return json.dumps(nest(SOUND | (settings or {})), indent=2) + "\n"


def saved(folder, content=None, name="ds.json"):
    """`content` is a file's bytes or text, or changes to a sound config by dotted path."""
    content = content if isinstance(content, str | bytes) else config_text(content)
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
