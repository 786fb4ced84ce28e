"""The steps of a rehearsal: the small model, its job, and the three runs. Each is forked from this process."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from zero3_shim.rehearse.ds_config import Settings
from zero3_shim.rehearse.factory import OwnModel
from zero3_shim.rehearse.job import STAGES, Job
from zero3_shim.rehearse.plain import Reference, caveats, run_plain
from zero3_shim.rehearse.ranks import RanksFailed, run_alone
from zero3_shim.rehearse.shrink import Miniature, shrink
from zero3_shim.rehearse.subject import CannotRehearse, Subject, first_line
from zero3_shim.rehearse.summary import RUNS
from zero3_shim.rehearse.verdicts import TIMEOUT, Verdict, logged, plain_verdicts, zero3_verdicts

T = TypeVar("T")
Verdicts = dict[str, Verdict]


def miniature_of(subject: Subject, folder: Path, log: Path | None) -> Miniature:
    return _apart(lambda: shrink(subject, folder / "model"), "shrinking failed", log)


def own_job(
    name: str, task: str | None, folder: Path, settings: Settings, log: Path | None, **options: Any
) -> tuple[Job, int]:
    """The job of a factory's model, and its number of parameters."""
    own = OwnModel(name)
    parameters, own.inputs = _apart(functools.partial(own.inspect, task), "the factory failed", log)
    return Job(folder, settings, own.batch, factory=own.build, **options), parameters


def reference_for(job: Job, stages: Sequence[str], log: Path | None) -> Reference:
    return _apart(lambda: run_plain(job, stages), "the job fails in plain PyTorch too", log)


def three_ways(job: Job, log: Path | None, progress: Callable[[str], None]) -> tuple[dict[str, Verdicts], list[str]]:
    """The verdicts of each run, and notes on how far they can be trusted."""
    progress(RUNS["plain"])
    reference = reference_for(job, STAGES, log)
    verdicts = {"plain": plain_verdicts(reference, STAGES)}
    for run in ("stock", "patched"):
        progress(RUNS[run])
        found = {}
        for stage, verdict in zero3_verdicts(job, reference, run == "patched", STAGES, log):
            progress(f"  {stage}: {verdict.status}")
            found[stage] = verdict
        verdicts[run] = {stage: found[stage] for stage in STAGES}
    if job.settings.precision == "fp32" or not caveats(job, reference):
        return verdicts, caveats(job, reference)

    progress("training again in fp32")
    exact = replace(job, settings=replace(job.settings, precision="fp32"))
    reference = reference_for(exact, ["train"], log)
    for run in (run for run in ("stock", "patched") if verdicts[run]["train"].passed):
        verdict = dict(zero3_verdicts(exact, reference, run == "patched", ["train"], log))["train"]
        verdicts[run]["train"] = verdict if verdict.passed else replace(verdict, message=f"in fp32, {verdict.message}")
    note = f"{job.settings.precision} rounding would hide errors in this small model, so it was also trained in fp32"
    return verdicts, [note, *caveats(exact, reference)]


def _apart(work: Callable[[], T], otherwise: str, log: Path | None) -> T:
    try:
        return run_alone(logged(work, log), TIMEOUT)
    except RanksFailed as error:
        failure = error.failures[0]
        context = "" if failure.kind == CannotRehearse.__name__ else f"{otherwise}: {failure.kind}: "
        raise CannotRehearse(context + first_line(failure.message)) from error
