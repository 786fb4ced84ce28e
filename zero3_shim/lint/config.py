"""A DeepSpeed config as its job will read it. Every accessor copes with any value in any position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zero3_shim.lint.job import Job
from zero3_shim.lint.schema import Schema, schema_of
from zero3_shim.lint.values import ABSENT, AUTO, KeyPath, as_boolean, as_number, lookup

ZERO = "zero_optimization"
STAGE = f"{ZERO}.stage"
OFFLOAD_OPTIMIZER = f"{ZERO}.offload_optimizer"
OFFLOAD_PARAM = f"{ZERO}.offload_param"
GATHER_ON_SAVE = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"
FORCE_CPU_OPTIMIZER = "zero_force_ds_cpu_optimizer"
CLIPPING = "gradient_clipping"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
BATCH = "train_batch_size"

_DEPRECATED_OFFLOAD_FLAG = {OFFLOAD_OPTIMIZER: f"{ZERO}.cpu_offload", OFFLOAD_PARAM: f"{ZERO}.cpu_offload_param"}


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    job: Job

    @property
    def schema(self) -> Schema:
        return schema_of(self.job.deepspeed)

    def get(self, path: str | KeyPath) -> Any:
        return lookup(self.values, path)

    def has(self, path: str | KeyPath) -> bool:
        return self.get(path) is not ABSENT

    def block(self, path: str | KeyPath) -> Mapping[str, Any]:
        value = self.get(path)
        return value if isinstance(value, Mapping) else {}

    def has_block(self, path: str) -> bool:
        return isinstance(self.get(path), Mapping)

    def number(self, path: str) -> int | float | None:
        return as_number(self.get(path))

    def text(self, path: str) -> str:
        value = self.get(path)
        return value if isinstance(value, str) else ""

    def is_on(self, path: str, default: bool = False) -> bool:
        value = as_boolean(self.get(path))
        return default if value is None else value

    @property
    def stage(self) -> int | None:
        """None when the stage is not valid, which a rule of its own reports."""
        written = self.get(STAGE)
        if written is ABSENT:
            return int(self.get(ZERO) is True)
        if written == AUTO:
            return 0 if self.job.frontend == "deepspeed" else 2
        stage = as_number(written)
        return int(stage) if stage in (0, 1, 2, 3) else None

    @property
    def below_stage_3(self) -> bool:
        return self.stage in (0, 1, 2)

    def offload(self, block: str) -> str | None:
        """Where OFFLOAD_OPTIMIZER or OFFLOAD_PARAM sends its tensors: "cpu", "nvme" or nowhere."""
        device = self.text(f"{block}.device")
        if device in ("cpu", "nvme"):
            return device
        return "cpu" if self.is_on(_DEPRECATED_OFFLOAD_FLAG[block]) else None

    @property
    def offload_ratio(self) -> float:
        ratio = self.number(f"{OFFLOAD_OPTIMIZER}.ratio")
        return ratio if ratio is not None and 0 <= ratio <= 1 else 1

    @property
    def clipping(self) -> float | None:
        """The norm that DeepSpeed will clip to, 0 for no clipping, or None when that cannot be told."""
        written = self.get(CLIPPING)
        if written is ABSENT:
            return 1.0 if self.job.deepspeed >= (0, 19, 3) else 0
        if written == AUTO and self.job.frontend != "deepspeed" and not self.job.running:
            return as_number(self.job.args.get("max_grad_norm", 1.0))
        return as_number(written)

    def precision_on(self, name: str) -> bool:
        """Whether "fp16" or "bf16" is known to be on."""
        written = self.get(f"{name}.enabled")
        if written is ABSENT and name == "bf16":
            written = self.get("bfloat16.enabled")
        if written is ABSENT or written == AUTO:
            return self.job.args.get(name) is True or self.job.mixed_precision == name
        return as_boolean(written) is True

    @property
    def optimizer(self) -> str:
        """The `optimizer` block's type in lower case; empty when the script brings the optimizer."""
        return self.text("optimizer.type").lower()
