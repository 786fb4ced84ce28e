"""Makes two hosts on this machine, trains across them with each launch script, and removes what it made.

Exits with 0 only if the weights of every two-node run match those of a single process.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from local_cluster.hosts import Hosts, NamespaceHosts, Unavailable
from local_cluster.jobs import LAUNCHERS, SERVICES, Job
from local_cluster.training import TOLERANCE, difference, train_across, train_alone

_JOB_SECONDS = 300


def main() -> int:
    parser = argparse.ArgumentParser(prog="multinode_local.sh", description=__doc__)
    add = parser.add_argument
    add("--launcher", action="append", choices=LAUNCHERS, help="repeatable (default: each one that can run here)")
    add("--ranks-per-node", type=int, choices=(1, 2, 4), default=1)
    add("--loopback", action="store_true", help="use two loopback nodes even where namespaces can be made")
    add("--verbose", action="store_true", help="print each job's output")
    options = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory(prefix="zero3-local-") as folder,
        contextlib.closing(_make_hosts(Path(folder), options.loopback)) as hosts,
    ):
        print(f"Hosts: {hosts.kind}", flush=True)
        return 0 if _compare_all(hosts, options) else 1


def _make_hosts(folder: Path, loopback: bool) -> Hosts:
    try:
        return Hosts(folder) if loopback else NamespaceHosts(folder)
    except Unavailable as reason:
        print(f"Using loopback, because {reason}")
        return Hosts(folder)


def _compare_all(hosts: Hosts, options: argparse.Namespace) -> bool:
    reference = hosts.folder / "reference"
    if not _succeeds(train_alone(hosts, reference), options.verbose):
        print("The single-process run FAILED")
        return False
    passed = True
    for launcher in dict.fromkeys(options.launcher or LAUNCHERS):
        start, output = time.monotonic(), hosts.folder / f"output of {launcher}"
        try:
            if launcher in SERVICES:
                SERVICES[launcher](hosts)
        except (Unavailable, RuntimeError) as reason:
            print(f"{launcher:17} {'FAILED' if options.launcher else 'skipped'}: {reason}", flush=True)
            passed &= not options.launcher
            continue
        if not _succeeds(train_across(hosts, launcher, output, options.ranks_per_node), options.verbose):
            print(f"{launcher:17} FAILED")
            return False  # it may still hold the hosts' ports
        error = difference(reference, output)
        passed &= error <= TOLERANCE
        verdict = "weights match" if error <= TOLERANCE else "WEIGHTS DIFFER"
        print(
            f"{launcher:17} {verdict} (error {error:.1e} of the update, {time.monotonic() - start:.0f} s)", flush=True
        )
    return passed


def _succeeds(job: Job, verbose: bool) -> bool:
    try:
        failed = any(job.wait(_JOB_SECONDS))
    except TimeoutError as error:
        print(error)
        return False
    if failed or verbose:
        print(job.output, end="")
    return not failed


if __name__ == "__main__":
    sys.exit(main())
