"""A DeepSpeed config as its job will read it. Every accessor copes with any value in any position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zero3_shim.validate.job import Job
from zero3_shim.validate.schema import Schema, schema_of
from zero3_shim.validate.values import ABSENT, AUTO, KeyPath, as_boolean, as_number, key_path, lookup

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
_OPTIMIZER_CLASSES = {  # without optimizer offload, and with it
    "adam": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adamw": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adagrad": (None, "DeepSpeedCPUAdagrad"),
    "lamb": ("FusedLamb", "FusedLamb"),
    "lion": ("FusedLion", "DeepSpeedCPULion"),
}


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    job: Job

    @property
    def schema(self) -> Schema:
        return schema_of(self.job.deepspeed)

    def knows(self, path: str) -> bool:
        """Whether this DeepSpeed release has the key."""
        return key_path(path) in self.schema.keys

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

    @property
    def offloads_partly(self) -> bool:
        return self.stage == 3 and self.offload(OFFLOAD_OPTIMIZER) is not None and self.offload_ratio < 1

    @property
    def world_size(self) -> int | None:
        """How many ranks share a batch. Unknown where the config splits the model in other ways as well."""
        split = any((self.number(path) or 1) > 1 for path in ("sequence_parallel_size", "tensor_parallel.autotp_size"))
        return None if split else self.job.world_size

    def precision_on(self, name: str) -> bool | None:
        """Whether "fp16" or "bf16" is on, or None when the job does not say."""
        block = "bfloat16" if name == "bf16" and not self.has(name) and self.has("bfloat16") else name
        written = self.get(f"{block}.enabled")
        if self.job.frontend == "deepspeed" or (self.has(block) and written != AUTO):
            return as_boolean(written) is True
        if asked := [kind for kind in ("fp16", "bf16") if self.job.args.get(kind)]:
            return name in asked
        return self.job.mixed_precision == name if self.job.mixed_precision else self.job.args.get(name)

    @property
    def precision(self) -> str | None:
        """The weights' dtype, or None when the job does not say."""
        fp16, bf16 = self.precision_on("fp16"), self.precision_on("bf16")
        return "fp16" if fp16 else "bf16" if bf16 else None if None in (fp16, bf16) else "fp32"

    @property
    def optimizer(self) -> str:
        """The `optimizer` block's type in lower case; empty when the script brings the optimizer."""
        return self.text("optimizer.type").lower()

    @property
    def script_optimizer(self) -> str:
        """The `optim` argument, or a class name, in lower case without underscores; empty when unknown."""
        optim = self.job.args.get("optim") or ""
        return str(getattr(optim, "value", optim)).rpartition(".")[2].replace("_", "").lower()

    @property
    def swaps_optimizer(self) -> bool:
        """Whether accelerate puts DeepSpeed's CPU optimizer in place of the script's."""
        offloads = self.text(f"{OFFLOAD_OPTIMIZER}.device") in ("cpu", "nvme")
        forced = bool(self.values.get(FORCE_CPU_OPTIMIZER, True))
        return self.job.frontend != "deepspeed" and offloads and forced and not self.has("optimizer")

    @property
    def optimizer_class(self) -> str | None:
        """The class of DeepSpeed's own that the `optimizer` block makes."""
        if self.optimizer in ("adam", "adamw") and self.block("optimizer.params").get("torch_adam"):
            return None
        on_accelerator, on_cpu = _OPTIMIZER_CLASSES.get(self.optimizer, (None, None))
        return on_cpu if self.offload(OFFLOAD_OPTIMIZER) else on_accelerator

    @property
    def steps_with_cpu_kernel(self) -> bool:
        name = (self.optimizer_class or "").lower() if self.has("optimizer") else self.script_optimizer
        return self.swaps_optimizer or name.startswith("deepspeedcpu")

    @property
    def may_use_cpu_adam(self) -> bool:
        """False only when the optimizer is known to be another."""
        if self.has("optimizer") or not self.offload(OFFLOAD_OPTIMIZER):
            return self.optimizer_class == "DeepSpeedCPUAdam"
        unknown = not self.script_optimizer and self.job.frontend != "trainer"
        return self.swaps_optimizer or unknown or self.script_optimizer == "deepspeedcpuadam"
