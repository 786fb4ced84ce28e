"""Offload to NVMe."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, STAGE, ZERO, Config
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO

ON_NVME = {f"{OFFLOAD_OPTIMIZER}.device": "nvme", f"{OFFLOAD_OPTIMIZER}.nvme_path": "swap"}
_DEFAULT_BUFFER = 100_000_000
_ADAM_BUFFERS = 4


def _swapping(config: Config) -> list[str]:
    blocks = (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM)
    return [block for block in blocks if config.stage == 3 and config.offload(block) == "nvme"]


@rule(ERROR, Example({f"{OFFLOAD_OPTIMIZER}.device": "nvme"}), ON_NVME, symptom="not NoneType")
def nvme_path_missing(config: Config) -> Iterator[Problem]:
    """NVMe offload needs a folder to swap to.

    accelerate turns `"auto"` into a folder called `none` in the working directory, which is a warning.
    """
    for block in _swapping(config):
        path = f"{block}.nvme_path"
        written = config.get(path)
        fix = 'Write "nvme_path": a folder on each node\'s own NVMe disk.'
        if written == AUTO and config.job.frontend != "deepspeed":
            yield Problem(path, "tensors are swapped to ./none, on whichever disk that is", fix, severity=WARNING)
        elif written is ABSENT or written in (None, AUTO):
            yield Problem(path, "there is no nvme_path, so DeepSpeed crashes as it starts", fix)


@rule(WARNING, Example({STAGE: 2, **ON_NVME}), {STAGE: 3})
def nvme_needs_stage_3(config: Config) -> Iterator[Problem]:
    """Below stage 3, `"nvme"` offloads the optimizer to RAM."""
    if config.stage in (1, 2) and config.offload(OFFLOAD_OPTIMIZER) == "nvme":
        yield Problem(
            f"{OFFLOAD_OPTIMIZER}.device",
            f"at ZeRO stage {config.stage} the optimizer goes to RAM, and the disk is not used",
            'Use stage 3, or write "cpu".',
        )


@rule(NOTE, Example(ON_NVME, libaio=False), {}, passing_with={"libaio": True})
def nvme_needs_libaio(config: Config) -> Iterator[Problem]:
    """NVMe offload compiles against libaio when the job starts.

    This is a note because the machine that checks a config is often not one that trains.
    """
    if not config.job.libaio:
        for block in _swapping(config)[:1]:
            yield Problem(
                f"{block}.device",
                "libaio.h is not on this machine; a node without it crashes as DeepSpeed starts",
                "Install libaio-dev (libaio-devel on Red Hat) on every node.",
            )


@rule(
    WARNING,
    Example(
        {f"{OFFLOAD_PARAM}.device": "nvme", f"{OFFLOAD_PARAM}.nvme_path": "swap", f"{OFFLOAD_PARAM}.buffer_size": 1e6}
    ),
    {f"{OFFLOAD_PARAM}.buffer_size": 1e8},
)
def nvme_buffer_too_small(config: Config) -> Iterator[Problem]:
    """Each swap buffer must hold one rank's shard of the largest parameter.

    That is usually the embedding: vocabulary times hidden size, over the world size. The file does not name the model,
    so this is reported when the buffers cannot hold a parameter of 100 million elements.
    """
    path = f"{OFFLOAD_PARAM}.buffer_size"
    size = config.number(path)
    if OFFLOAD_PARAM in _swapping(config) and size is not None and size * (config.world_size or 1) < _DEFAULT_BUFFER:
        yield Problem(
            path,
            f"the run crashes if one rank's shard of any parameter has more than {size:,.0f} elements",
            "Write at least vocab_size * hidden_size / world size; the default is 1e8.",
        )


@rule(
    ERROR,
    Example({**ON_NVME, f"{OFFLOAD_OPTIMIZER}.pipeline_write": True, f"{ZERO}.sub_group_size": 1e6}),
    {f"{OFFLOAD_OPTIMIZER}.buffer_count": 8},
    symptom="ran out of swap buffers",
)
def nvme_too_few_buffers(config: Config) -> Iterator[Problem]:
    """Adam needs four swap buffers, and four more for each of `pipeline_read` and `pipeline_write`.

    The four hold a sub-group's weights, gradient and two moments, and `buffer_count` defaults to 4. With both options
    on, 8 is enough only for a rank with two sub-groups, which is a warning. Parameter offload needs at least one.
    """
    for block in _swapping(config):
        path = f"{block}.buffer_count"
        count = _ADAM_BUFFERS if config.get(path) in (ABSENT, AUTO) else config.number(path)
        in_flight = 1 + sum(config.is_on(f"{block}.pipeline_{way}") for way in ("read", "write"))
        needed = _ADAM_BUFFERS * in_flight if block == OFFLOAD_OPTIMIZER and config.may_use_cpu_adam else 1
        if count is not None and 0 <= count < needed:
            yield Problem(
                path,
                f"DeepSpeed runs out of swap buffers and crashes: it has {count} and needs {needed}",
                f'Write "buffer_count": {max(needed, 5 if block == OFFLOAD_PARAM else 4)}.',
                severity=WARNING if count >= 2 * _ADAM_BUFFERS else None,
            )
