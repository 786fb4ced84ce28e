"""The cluster check's rounds. Every rank runs them; rank 0 judges and prints."""

import contextlib
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zero3_shim.cluster import facts
from zero3_shim.cluster.collectives import time_collectives
from zero3_shim.cluster.comparisons import compare_all
from zero3_shim.cluster.meeting import Meeting, NoAnswer, within
from zero3_shim.cluster.path_comparisons import compare_nvme, compare_path
from zero3_shim.cluster.paths import Probe
from zero3_shim.cluster.table import Table
from zero3_shim.findings import ERROR, Finding, describe, exit_code
from zero3_shim.nodes.place import Place
from zero3_shim.terminal import counted

_DEFAULT_MEGABYTES = {"nccl": 256, "gloo": 16}


@dataclass
class Request:
    config: str
    paths: list[str]
    local_paths: list[str]
    timeout: float
    megabytes: float | None


def check_cluster(place: Place, request: Request) -> int:
    """0 if the job can run, and 1 if not: the same on every rank."""
    try:
        return _Check(place, request).run()
    except NoAnswer as error:
        if place.local_rank == 0:
            print(describe(_no_answer(place, error)), flush=True)
        return 1


def _no_answer(place: Place, error: NoAnswer) -> Finding:
    where = f"{place.address}:{place.port}"
    if place.rank == 0:
        fix = "Check that MASTER_ADDR is this node's address, and that no other job holds MASTER_PORT."
        return Finding("store-failed", ERROR, f"cannot open the job's store at {where}: {error}", fix)
    message = f"{place.name([0]).removeprefix('rank 0 on ')} never joined, or has left: {where}: {error}"
    fix = "Look at its own log, and check MASTER_ADDR and the firewall. If it is only slow to start, raise --timeout."
    return Finding("node-missing", ERROR, message, fix)


class _Check:
    def __init__(self, place: Place, request: Request) -> None:
        self.place, self.request = place, request
        self.meeting = Meeting(place, request.timeout)
        self.table = Table(place)
        self.leads = place.rank == 0

    def run(self) -> int:
        self._call_the_roll()
        self._compare()
        if self.meeting.announce("sound", not exit_code(self.table.findings)):
            self._time()
        elif self.leads:
            self.table.rows.append(("all-gather, reduce-scatter", "skipped", "", ""))
        # A launcher ends every rank when the first one fails, so none may leave before the table is out.
        if self.leads:
            print(self.table, end="", flush=True)
        code = self.meeting.announce("exit code", exit_code(self.table.findings))
        if code and not self.leads and self.place.local_rank == 0:
            print("zero3-shim: the cluster check failed; node 0 has printed the table", file=sys.stderr, flush=True)
        with contextlib.suppress(NoAnswer):
            self.meeting.gather("leaving", None, 5)  # the store goes with rank 0
        return code

    def _call_the_roll(self) -> None:
        place = self.place
        for rank, introduction in self.meeting.gather("hello", place.introduction(), self.request.timeout).items():
            place.meet(rank, introduction)
        size = f"{counted(len(set(place.node_of)), 'node')}, {counted(place.world_size, 'rank')}"
        if missing := set(range(place.world_size)) - set(self.meeting.present):
            message = f"never joined within {self.request.timeout:g} s"
            fix = f"Look at its own log, and check that it can reach {place.address}:{place.port}. "
            fix += "If it is only slow to start, raise --timeout."
            self.table.fault("nodes", size, dict.fromkeys(missing, "never joined"), ERROR, "node-missing", message, fix)
        else:
            self.table.fine("nodes", size)

    def _gather(self, topic: str, work: Callable[[], Any], activity: str, fix: str) -> dict[int, Any]:
        """Each rank's result of `work()`, for rank 0. A rank where it fails or hangs gets a row in the table."""
        expected = self.meeting.present
        try:
            report = {"result": within(self.meeting.patience, work)}
        except Exception as error:
            report = {"error": " ".join(str(error).split())[:300] or type(error).__name__}
        reports = self.meeting.gather(topic, report, self.meeting.patience + 2)
        silent = {rank: "stopped answering" for rank in expected if rank not in reports}
        errors = silent or {rank: report["error"] for rank, report in reports.items() if "error" in report}
        if errors and self.leads:
            message = f"{activity} failed: {errors[min(errors)]}"
            self.table.fault(activity, "", errors, ERROR, f"{topic}-failed", message, fix)
        return {rank: report["result"] for rank, report in reports.items() if "result" in report}

    def _compare(self) -> None:
        request = self.request
        token, paths, local_paths = self.meeting.announce(
            "paths", (secrets.token_hex(8), request.paths, request.local_paths)
        )
        config: dict[str, Any] = {}
        probes: list[Probe] = []

        def mark() -> None:
            config.update(facts.config(request.config))
            # Two names for one folder must not share a marker.
            everything = enumerate([*paths, *local_paths, *config["nvme"]])
            probes.extend(Probe(path, f"{token}-{index}") for index, path in everything)
            for probe in probes:
                probe.mark(self.place.rank)

        def unmark() -> None:
            for probe in probes:
                probe.unmark()

        def look() -> dict[str, Any]:
            return {
                "versions": facts.versions(),
                "config": config or facts.config(request.config),
                "settings": facts.settings(),
                "network": facts.network(self.place),
                "device": facts.device(self.place),
                "paths": [probe.look() for probe in probes],
            }

        try:
            fix = "Check that node for a hung mount or GPU driver."
            marked = self._gather("paths", mark, "reading the config and the paths", fix)
            usable = self.meeting.announce("marked", list(marked))
            reports = self._gather("report", look if self.place.rank in usable else dict, "inspecting the node", fix)
            self.meeting.announce("looked", None)
        finally:
            with contextlib.suppress(OSError):
                within(self.meeting.patience, unmark)
        if reports := {rank: report for rank, report in reports.items() if report}:
            self._judge(reports, len(paths), len(local_paths))

    def _judge(self, reports: dict[int, Any], shared: int, local: int) -> None:
        compare_all(self.table, reports)
        for index in range(max(len(report["paths"]) for report in reports.values())):
            seen = {rank: report["paths"][index] for rank, report in reports.items() if index < len(report["paths"])}
            if index < shared + local:
                compare_path(self.table, seen, must_be_shared=index < shared)
            else:
                compare_nvme(self.table, seen)

    def _time(self) -> None:
        backend, ranks = facts.backend(), self.place.world_size
        megabytes = self.meeting.announce("size", self.request.megabytes or _DEFAULT_MEGABYTES[backend])
        size = int(megabytes * 1e6)
        fix = f"The nodes reach node 0's store, but not each other over {backend}. "
        fix += f"Check {backend.upper()}_SOCKET_IFNAME and the firewall: it uses ports of its own choosing."
        fix += " NCCL_DEBUG=INFO says more." if backend == "nccl" else ""
        timings = self._gather(
            "collective",
            lambda: time_collectives(self.meeting.store, self.place, backend, size, self.meeting.patience),
            "all-gather, reduce-scatter",
            fix,
        )
        for name in timings[0] if len(timings) == ranks and self.leads else ():
            seconds = max(timing[name] for timing in timings.values())
            rate = f", {size * (ranks - 1) / ranks / seconds / 1e9:.3g} GB/s bus bandwidth" * (ranks > 1)
            self.table.fine(name, f"{megabytes:g} MB in {seconds * 1e3:.1f} ms{rate}")
