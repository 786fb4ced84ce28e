"""Runs train.py across the hosts and in one process, and compares the weights."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from local_cluster.hosts import Hosts
from local_cluster.jobs import Job, start_job

PROGRAM = Path(__file__).with_name("train.py")
CONFIG = Path(__file__).with_name("ds.json")
TOLERANCE = 1e-3


def train_alone(hosts: Hosts, output: Path) -> Job:
    log = output.with_suffix(".log")
    return Job([hosts.start(0, [sys.executable, PROGRAM, output], log)], [log])


def train_across(hosts: Hosts, launcher: str, output: Path, ranks_per_node: int, extra: Sequence[object] = ()) -> Job:
    output.mkdir(exist_ok=True)
    arguments = ["--config", CONFIG, "--path", output, "--", PROGRAM, output, "--deepspeed", CONFIG, *extra]
    return start_job(hosts, launcher, arguments, ranks_per_node)


def difference(reference: Path, output: Path) -> float:
    """The worst weight's error, as a share of how far training moved it. So untrained weights score 1."""
    initial, expected = (load_file(reference / f"{name}.safetensors") for name in ("initial", "model"))
    actual = load_file(output / "model.safetensors")
    errors = [
        np.abs(actual[name] - weight).max() / np.abs(weight - initial[name]).max() for name, weight in expected.items()
    ]
    return float(np.max(errors))
