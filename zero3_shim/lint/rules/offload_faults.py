"""Legal offload settings that some DeepSpeed releases get wrong."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR
from zero3_shim.lint.config import CLIPPING, OFFLOAD_OPTIMIZER, Config
from zero3_shim.lint.rule import Example, Problem, rule

# A limit this high is a way of writing "no clipping": no run that is still learning has such a norm.
_NORM_NEVER_REACHED = 1e6


@rule(
    ERROR,
    Example({f"{OFFLOAD_OPTIMIZER}.device": "cpu"}, deepspeed="0.14.2"),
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
    Example(
        {f"{OFFLOAD_OPTIMIZER}.device": "cpu", f"{OFFLOAD_OPTIMIZER}.ratio": 0.5},
        deepspeed="0.14.2",
        args={"max_grad_norm": 0},
    ),
    {f"{OFFLOAD_OPTIMIZER}.ratio": 1},
    since=(0, 12, 3),
    before=(0, 20, 2),
    stops_live_run=True,
)
def partial_offload_ignores_schedule(config: Config) -> Iterator[Problem]:
    """The weights that `ratio` keeps on the accelerator never follow the learning-rate schedule.

    They have an optimizer of their own, which copies the first parameter group's learning rate once, at start-up.
    Nothing fails: part of the model trains at that rate for the whole run.
    """
    job = config.job
    trainer_schedules = job.frontend == "trainer" and job.args.get("lr_scheduler_type") != "constant"
    partial = config.stage == 3 and config.offload(OFFLOAD_OPTIMIZER) and config.offload_ratio < 1
    if partial and (config.text("scheduler.type") or trainer_schedules):
        yield Problem(
            f"{OFFLOAD_OPTIMIZER}.ratio",
            f"on DeepSpeed {job.deepspeed}, the weights that stay on the accelerator keep their first learning rate "
            "while the rest follow the schedule, so the model trains wrongly with no message",
            'Upgrade DeepSpeed to 0.20.2 or later, or write "ratio": 1.',
        )
