"""An `accelerate launch` config, and the DeepSpeed config that accelerate makes of it."""

import os
from dataclasses import replace
from typing import Any

from zero3_shim.validate import config
from zero3_shim.validate.document import Document
from zero3_shim.validate.files import is_yaml
from zero3_shim.validate.job import Job
from zero3_shim.validate.values import AUTO, KeyPath, as_number, nest

BLOCK = "deepspeed_config"
FILE = "deepspeed_config_file"
# Each key of the block that stands for a DeepSpeed key, with that key and accelerate's default.
INLINE: dict[str, tuple[str, Any]] = {
    "zero_stage": (config.STAGE, 2),
    "gradient_accumulation_steps": (config.ACCUMULATION, AUTO),
    "gradient_clipping": (config.CLIPPING, AUTO),
    "offload_optimizer_device": (f"{config.OFFLOAD_OPTIMIZER}.device", "none"),
    "offload_param_device": (f"{config.OFFLOAD_PARAM}.device", "none"),
    "offload_optimizer_nvme_path": (f"{config.OFFLOAD_OPTIMIZER}.nvme_path", "none"),
    "offload_param_nvme_path": (f"{config.OFFLOAD_PARAM}.nvme_path", "none"),
    "zero3_save_16bit_model": (config.GATHER_ON_SAVE, False),
}


def is_launch_config(document: Document) -> bool:
    """accelerate also reads its own config from JSON."""
    return is_yaml(document.file) or not {"distributed_type", "compute_environment"}.isdisjoint(document.values)


class Launch:
    def __init__(self, document: Document, job: Job) -> None:
        self.file = document.file
        self.values = document.values
        block = self.values.get(BLOCK)
        self.block: dict[str, Any] = block if isinstance(block, dict) else {}
        self.uses_deepspeed = self.values.get("distributed_type") == "DEEPSPEED"
        written = self.block.get(FILE)
        self.written_file = written if isinstance(written, str) and written != "none" else None
        self.has_inline_config = self.uses_deepspeed and self.written_file is None
        processes = None if self.values.get("parallelism_config") else self.values.get("num_processes")
        precision = self.values.get("mixed_precision")
        self.job = replace(
            job,
            frontend="accelerate" if job.frontend == "deepspeed" else job.frontend,
            world_size=job.world_size or (processes if type(processes) is int and 0 < processes < 2**31 else None),
            mixed_precision=precision.lower() if isinstance(precision, str) else None,
        )

    @property
    def config_file(self) -> str | None:
        """The JSON that accelerate will open from here; failing that, the one that the author seems to mean."""
        if not self.written_file or not self.uses_deepspeed:
            return None
        candidates = (self.written_file, os.path.join(os.path.dirname(self.file), self.written_file))
        return next((file for file in candidates if os.path.isfile(file)), None)

    def inline_config(self) -> dict[str, Any]:
        settings = {config.MICRO_BATCH: AUTO, config.BATCH: AUTO}
        for name, (path, default) in INLINE.items():
            settings[path] = default if self.block.get(name) is None else _as_exported(name, self.block[name])
        return nest(settings)

    def source_of(self, path: KeyPath) -> KeyPath | None:
        """The YAML key behind a key of `inline_config`."""
        return next(((BLOCK, name) for name, (key, _) in INLINE.items() if key == ".".join(path)), None)


def respell(text: str, name: str) -> str:
    """A message about a DeepSpeed key, in terms of the YAML key `name` that stands for it."""
    for key in (name, "zero_stage"):
        path = INLINE[key][0]
        text = text.replace(path, key).replace(f'"{path.rpartition(".")[2]}": ', f"{key}: ")
    return text


def _as_exported(name: str, value: Any) -> Any:
    """Values reach the workers as text in environment variables, so quotes and case are lost on the way."""
    if name == "zero3_save_16bit_model":
        return str(value).lower() == "true"
    if name.endswith("_nvme_path"):
        return str(value)
    if name.endswith("_device"):
        return str(value).lower()
    return value if as_number(value) is None else as_number(value)
