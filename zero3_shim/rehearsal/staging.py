"""Sets a rehearsal up: the small model, its job, and the plain run. Each step runs in a process of its own."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from zero3_shim.rehearsal.ds_config import Settings
from zero3_shim.rehearsal.factory import OwnModel
from zero3_shim.rehearsal.job import Job
from zero3_shim.rehearsal.plain import Reference, run_plain
from zero3_shim.rehearsal.ranks import RanksFailed, run_alone
from zero3_shim.rehearsal.shrink import Miniature, shrink
from zero3_shim.rehearsal.subject import CannotRehearse, Subject, first_line
from zero3_shim.rehearsal.verdicts import TIMEOUT, logged

T = TypeVar("T")


def miniature_of(subject: Subject, folder: Path, log: Path | None) -> Miniature:
    return _apart(lambda: shrink(subject, folder / "model"), "shrinking failed", log)


def job_for(subject: Subject, miniature: Miniature, folder: Path, settings: Settings, **options: Any) -> Job:
    return Job(folder, settings, miniature.inputs.batch, subject.model_class, **options)


def own_job(
    name: str, task: str | None, folder: Path, settings: Settings, log: Path | None, **options: Any
) -> tuple[Job, int]:
    """The job of a factory's model, and its number of parameters."""
    own = OwnModel(name)
    parameters, own.inputs = _apart(functools.partial(own.inspect, task), "the factory failed", log)
    return Job(folder, settings, own.batch, factory=own.build, **options), parameters


def reference_for(job: Job, stages: Sequence[str], log: Path | None) -> Reference:
    return _apart(lambda: run_plain(job, stages), "the job fails in plain PyTorch too", log)


def _apart(work: Callable[[], T], otherwise: str, log: Path | None) -> T:
    try:
        return run_alone(logged(work, log), TIMEOUT)
    except RanksFailed as error:
        failure = error.failures[0]
        context = "" if failure.kind == CannotRehearse.__name__ else f"{otherwise}: {failure.kind}: "
        raise CannotRehearse(context + first_line(failure.message)) from error
