"""Legal offload settings that some DeepSpeed releases get wrong."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, WARNING
from zero3_shim.validate.config import CLIPPING, OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, ZERO, Config
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.offload import ON_CPU
from zero3_shim.validate.rules.offload_variants import HALF, RATIO, SUPER_OFFLOAD
from zero3_shim.validate.values import ABSENT

# A limit this high is a way of writing "no clipping": no run that is still learning has such a norm.
_NORM_NEVER_REACHED = 1e6


@rule(
    ERROR,
    Example(ON_CPU, deepspeed="0.14.2"),
    {},
    passing_with={"deepspeed": "0.14.3"},
    symptom="Expected all tensors to be on the same device",
    since=(0, 14, 1),
    before=(0, 14, 3),
    stops_live_run=True,
)
def offload_clipping_crash(config: Config) -> Iterator[Problem]:
    """Clipping offloaded gradients crashes.

    Optimizer offload keeps the fp32 gradients on the CPU. These two releases leave the factor that clips them on the
    accelerator, so the run dies at the first step whose norm is over the limit, which can be hours in. Writing
    `"device": "auto"` seems to help only because it switches offload off.
    """
    clipping = config.clipping
    if config.stage == 3 and config.offload(OFFLOAD_OPTIMIZER) and clipping and 0 < clipping < _NORM_NEVER_REACHED:
        yield Problem(
            f"{OFFLOAD_OPTIMIZER}.device",
            f"DeepSpeed {config.job.deepspeed} crashes when it clips offloaded gradients: at the first step whose "
            f"norm is above {clipping:g}, the gradients are on the CPU and their scale is not",
            "Upgrade DeepSpeed to 0.14.3 or later. To stay on this release, give up optimizer offload or clipping "
            f'("{CLIPPING}": 0, with max_grad_norm=0 under the Trainer).',
        )


@rule(
    ERROR,
    Example(HALF, deepspeed="0.18.2"),
    {RATIO: 1},
    since=(0, 12, 3),
    before=(0, 20, 2),
    stops_live_run=True,
)
def partial_offload_ignores_schedule(config: Config) -> Iterator[Problem]:
    """The weights that `ratio` keeps on the accelerator never follow the learning-rate schedule.

    They have an optimizer of their own, which copies the first parameter group's learning rate once, at start-up.
    Nothing fails: part of the model trains at that rate for the whole run. Where only the script can show whether
    there is a schedule, this is a warning.
    """
    job = config.job
    trainer_schedules = job.frontend == "trainer" and job.args.get("lr_scheduler_type") != "constant"
    scheduled = config.text("scheduler.type") or trainer_schedules
    if config.offloads_partly and (scheduled or job.frontend != "trainer"):
        yield Problem(
            RATIO,
            f"on DeepSpeed {job.deepspeed}, the weights that stay on the accelerator keep their first learning rate "
            "while the rest follow the schedule, so the model trains wrongly with no message",
            'Upgrade DeepSpeed to 0.20.2 or later, or write "ratio": 1.',
            severity=None if scheduled else WARNING,
        )


@rule(
    ERROR,
    Example({**ON_CPU, SUPER_OFFLOAD: True}, deepspeed="0.18.2"),
    {SUPER_OFFLOAD: ABSENT},
    since=(0, 18, 0),
    before=(0, 18, 9),
)
def super_offload_broken(config: Config) -> Iterator[Problem]:
    """`super_offload` crashes on its first releases.

    Up to 0.18.3 it cannot be constructed. Up to 0.18.8 it fails with two or more parameter groups, which the Trainer
    makes for weight decay; where the number of groups is not known, this is a warning.
    """
    if config.stage == 3 and config.is_on(SUPER_OFFLOAD):
        job = config.job
        certain = job.deepspeed < (0, 18, 4) or (job.frontend == "trainer" and not config.has("optimizer"))
        yield Problem(
            SUPER_OFFLOAD,
            f"super_offload crashes on DeepSpeed {job.deepspeed}{'' if certain else ' with several parameter groups'}",
            "Upgrade DeepSpeed to 0.18.9 or later, or delete the key.",
            severity=None if certain else WARNING,
        )


@rule(
    WARNING,
    Example({**ON_CPU, "optimizer.type": "Muon", f"{ZERO}.reduce_scatter": False}, "deepspeed", "0.19.7"),
    {},
    passing_with={"deepspeed": "0.19.8"},
    since=(0, 18, 9),
    before=(0, 19, 8),
)
def muon_offload_fault(config: Config) -> Iterator[Problem]:
    """Muon with optimizer offload at stage 3 is reported to make wrong updates, or to crash on mixed devices.

    The report is deepspeedai/DeepSpeed#8463. It is a warning because it has not been reproduced here.
    """
    if config.stage == 3 and config.optimizer == "muon" and config.offload(OFFLOAD_OPTIMIZER):
        yield Problem(
            f"{OFFLOAD_OPTIMIZER}.device",
            f"on DeepSpeed {config.job.deepspeed}, offloaded Muon is reported to update wrongly or to crash",
            "Upgrade DeepSpeed to 0.19.8 or later, or do without optimizer offload.",
        )


@rule(WARNING, Example({**ON_CPU, f"{ZERO}.zero_hpz_partition_size": 2}), {OFFLOAD_OPTIMIZER: ABSENT}, since=(0, 10, 0))
def hpz_with_offload(config: Config) -> Iterator[Problem]:
    """ZeRO++'s secondary partitions with offload are reported to stop a model learning.

    The report, deepspeedai/DeepSpeed#6926, shows a flat loss and a gradient norm of 0 on several nodes. Its cause and
    releases are not established, so this is a warning.
    """
    path = f"{ZERO}.zero_hpz_partition_size"
    offloads = config.offload(OFFLOAD_OPTIMIZER) or config.offload(OFFLOAD_PARAM)
    if config.stage == 3 and offloads and (config.number(path) or 1) > 1:
        yield Problem(
            path,
            "together with offload, this is reported to give a flat loss and zero gradients",
            "Delete the key, or check on a short run that the loss falls.",
        )
