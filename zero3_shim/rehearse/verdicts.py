"""Plays a run under ZeRO-3 and judges each of its stages against the plain run."""

import os
import pickle
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from zero3_shim.rehearse import ds_config
from zero3_shim.rehearse.job import Job
from zero3_shim.rehearse.parity import Outcome, differences
from zero3_shim.rehearse.plain import Reference
from zero3_shim.rehearse.ranks import Failure, RanksFailed, run_alone, run_ranks
from zero3_shim.rehearse.subject import first_line
from zero3_shim.rehearse.zero3 import CHECKPOINT, SAVED_BY, Run, play

T = TypeVar("T")
Status = Literal["ok", "differs", "fails", "hangs", "not reached", "n/a"]

TIMEOUT = 600
IDLE_SECONDS = 3


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str = ""
    module: str = ""
    trace: str = ""

    @property
    def passed(self) -> bool:
        return self.status in ("ok", "n/a")


def plain_verdicts(reference: Reference, stages: Sequence[str]) -> dict[str, Verdict]:
    found = {stage: Verdict("ok") for stage in reference.outcomes}
    found |= {stage: Verdict("fails", error) for stage, error in reference.errors.items()}
    return {stage: found.get(stage, Verdict("n/a")) for stage in stages}


def zero3_verdicts(
    job: Job, reference: Reference, patched: bool, stages: Sequence[str], log: Path | None, timeout: float = TIMEOUT
) -> Iterator[tuple[str, Verdict]]:
    """Each of `stages` with its verdict. After a failure, new ranks train again to reach the stages that are left."""
    parameters = sum(weight.numel() for weight in reference.outcomes["train"].weights.values())
    config = ds_config.scaled(job.settings, parameters, reference.smallest_matrix, keep_auto=not job.factory)
    run = Run(job, reference, config, patched, job.folder / ("patched" if patched else "stock"))
    shutil.rmtree(run.folder, ignore_errors=True)
    run.folder.mkdir()
    yield from ((stage, Verdict("n/a")) for stage in stages if stage not in reference.outcomes)

    left = [stage for stage in stages if stage in reference.outcomes]
    while left:
        together = [stage for stage in left if stage != "resume"]
        if together:
            played = list(dict.fromkeys(["load", *["train"] * (together != ["load"]), *together]))
            failure = _launch(run, played, log, timeout)
        else:
            played = ["resume"]
            failure = _launch(run, [CHECKPOINT], log, timeout) or _launch(run, played, log, timeout)
        for stage in [stage for stage in played if stage in left]:
            left.remove(stage)
            finished = all(run.result_file(stage, rank).exists() for rank in range(job.ranks))
            yield stage, _judge(run, stage, log) if finished or not failure else failure
            if not finished:
                if stage in ("load", "train"):
                    yield from ((later, Verdict("not reached")) for later in left)
                    return
                break


def _launch(run: Run, stages: Sequence[str], log: Path | None, timeout: float) -> Verdict | None:
    for rank in range(run.job.ranks):
        run.module_file(rank).unlink(missing_ok=True)
    try:
        run_ranks(logged(lambda: play(run, stages), log), run.job.ranks, timeout, grace=1, idle=IDLE_SECONDS)
    except RanksFailed as error:
        return _failed(run, error.failures, log)
    return None


def _failed(run: Run, failures: list[Failure], log: Path | None) -> Verdict:
    """A rank that raises takes its peers down with it, so theirs are not the errors to show."""
    files = {failure.rank: run.module_file(failure.rank) for failure in failures}
    modules = {rank: file.read_text().strip() for rank, file in sorted(files.items()) if file.exists()}
    first = min(failures, key=lambda failure: (failure.kind == "hang", _is_consequence(failure)))
    places = "".join(f"; rank {rank} was in {module}" for rank, module in modules.items() if module)
    if first.kind == "hang":
        return Verdict("hangs", f"the ranks wait for each other{places}", modules.get(first.rank, ""), first.trace)
    if first.kind == "crash" and log and "collective mismatch" in log.read_text(errors="replace")[-2000:]:
        message = f"the ranks made collectives that do not match, which on NCCL hangs or corrupts{places}"
    else:
        message = f"rank {first.rank}: {first.kind}: {first_line(first.message)}"
    return Verdict("fails", message, modules.get(first.rank, ""), first.trace)


def _is_consequence(failure: Failure) -> bool:
    return bool(re.search("gloo/transport|Connection (closed|reset)", failure.message))


def _judge(run: Run, stage: str, log: Path | None) -> Verdict:
    expected = run.reference.outcomes[stage]
    if stage == "save":
        return _judge_saved(run, expected, log)
    by_rank = [pickle.loads(run.result_file(stage, rank).read_bytes()) for rank in range(run.job.ranks)]
    losses = [sum(each) / len(each) for each in zip(*(outcome.losses for outcome in by_rank), strict=False)]
    if len(losses) != len(expected.losses):
        return Verdict("differs", f"it ran {len(losses)} batches, not {len(expected.losses)}")
    weights = {name: weight for outcome in by_rank for name, weight in outcome.weights.items()}
    if stage == "load":  # a fix may have made buffers of plain attributes
        weights = {name: weight for name, weight in weights.items() if name in expected.weights}
    return _compare(run, expected, Outcome(losses, weights))


def _judge_saved(run: Run, expected: Outcome, log: Path | None) -> Verdict:
    for saver in SAVED_BY:
        folder = run.folder / saver
        if saver == SAVED_BY[0] and not any(folder.glob("*.safetensors")):
            return Verdict("fails", f"{saver} wrote no weights that transformers can load")
        if folder.exists():
            try:
                weights = run_alone(logged(lambda: run.job.reload(folder), log))  # noqa: B023
            except RanksFailed as error:
                failure = error.failures[0]
                message = f"what {saver} wrote does not load: {first_line(failure.message)}"
                return Verdict("fails", message, trace=failure.trace)
            if not (verdict := _compare(run, expected, Outcome(weights=weights))).passed:
                return replace(verdict, message=f"reloaded from {saver}, {verdict.message}")
    return Verdict("ok")


def _compare(run: Run, expected: Outcome, actual: Outcome) -> Verdict:
    untrained = expected is run.reference.outcomes["load"]
    found = differences(expected, actual, run.job.tolerance if untrained else run.reference.tolerance)
    if not found:
        return Verdict("ok")
    names = [name for line in found if (name := line.partition(" ")[0]) in expected.weights]
    more = f" (and {len(found) - 1} more differences)" * (len(found) > 1)
    first = found[0] if expected.losses else found[0].partition(";")[0]  # the rest is about training
    return Verdict("differs", first + more, names[0] if names else "", "\n".join(found))


def logged(work: Callable[[], T], log: Path | None) -> Callable[[], T]:
    """For a forked process: what the libraries print goes to `log`, or to stderr if there is none."""

    def run() -> T:
        sys.stdout = sys.stderr = log.open("a", buffering=1) if log else sys.stderr
        for descriptor in (1, 2):
            os.dup2(sys.stderr.fileno(), descriptor)
        return work()

    return run
