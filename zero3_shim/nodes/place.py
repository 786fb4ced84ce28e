"""Where this process stands in a job, whichever launcher started it."""

import base64
import json
import os
import re
import socket
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import psutil

_MOST_NAMED = 8


class BadEnvironment(Exception):
    """The launcher's variables do not describe a job."""


@dataclass
class Place:
    rank: int
    world_size: int
    local_rank: int
    address: str  # of node 0
    port: int
    node_of: list[int]  # by rank
    hosts: dict[int, str] = field(default_factory=dict)  # by node, as far as they are known

    @property
    def node(self) -> int:
        return self.node_of[self.rank]

    def introduction(self) -> dict:
        """What another rank needs in order to name this one."""
        return {"node": self.node, "host": self.hosts.get(self.node, socket.gethostname())}

    def meet(self, rank: int, introduction: dict) -> None:
        self.node_of[rank] = introduction["node"]
        self.hosts[introduction["node"]] = introduction["host"]

    def name(self, ranks: Iterable[int]) -> str:
        """`node 1 (gpu-b)` for all of a node's ranks, and `rank 3 on node 1 (gpu-b)` for some."""
        sizes = Counter(self.node_of)
        by_node: dict[int, list[str]] = {}
        for rank in sorted(ranks):
            by_node.setdefault(self.node_of[rank], []).append(str(rank))
        names = []
        for node, some in by_node.items():
            which = "" if len(some) == sizes[node] else f"rank{'s' * (len(some) > 1)} {','.join(some)} on "
            names.append(f"{which}node {node}" + (f" ({self.hosts[node]})" if node in self.hosts else ""))
        more = len(names) - _MOST_NAMED
        return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)

    def variables(self) -> dict[str, str]:
        """What torch.distributed and DeepSpeed read. srun sets none of them."""
        local_size = self.node_of.count(self.node)
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "LOCAL_SIZE": local_size,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in values.items()}


def locate(env: Mapping[str, str] = os.environ) -> Place:
    # torchrun inside srun has both sets of variables, and its own are the ones that count ranks.
    if "RANK" in env and "WORLD_SIZE" in env:
        return _under_launcher(env)
    if "SLURM_STEP_NUM_TASKS" in env:
        return _under_srun(env)
    return Place(0, 1, 0, "127.0.0.1", 0, [0])


def _under_launcher(env: Mapping[str, str]) -> Place:
    rank, world_size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    if rank >= world_size:
        raise BadEnvironment(f"RANK is {rank}, but WORLD_SIZE is only {world_size}")
    if not env.get("MASTER_ADDR"):
        raise BadEnvironment("RANK is set but MASTER_ADDR is not: set it to the address of node 0")
    slots = _deepspeed_slots()
    if sum(slots.values()) == world_size:
        node_of, hosts = _in_blocks(slots.values()), dict(enumerate(slots))
    else:
        local_size = _number(env, "LOCAL_WORLD_SIZE", _number(env, "LOCAL_SIZE", 1)) or 1
        node_of, hosts = [other // local_size for other in range(world_size)], {}
        node_of[rank] = _number(env, "GROUP_RANK", node_of[rank])
    local_rank, port = _number(env, "LOCAL_RANK", 0), _number(env, "MASTER_PORT", 29500)
    return Place(rank, world_size, local_rank, env["MASTER_ADDR"], port, node_of, hosts)


def _deepspeed_slots() -> dict[str, int]:
    """DeepSpeed's launcher keeps the hostfile's names on its command line, and nowhere else."""
    for ancestor in psutil.Process().parents():
        try:
            words = ancestor.cmdline()
        except psutil.Error:
            continue
        for word in words if "deepspeed.launcher.launch" in words else ():
            if word.startswith("--world_info="):
                world = json.loads(base64.urlsafe_b64decode(word.partition("=")[2]))
                return {host: len(devices) for host, devices in world.items()}
    return {}


def _under_srun(env: Mapping[str, str]) -> Place:
    command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
    try:
        hosts = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError) as error:  # containers often lack scontrol
        if "MASTER_ADDR" not in env:
            raise BadEnvironment(f"scontrol could not name node 0 ({error}): set MASTER_ADDR") from None
        hosts = []
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # such as 8(x3),4
    node_of = _in_blocks(int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1)))
    rank = _number(env, "SLURM_PROCID")
    node_of[rank] = _number(env, "SLURM_NODEID")
    port = _number(env, "MASTER_PORT", 20000 + _number(env, "SLURM_JOB_ID") % 1000)  # jobs may share a node
    address = env.get("MASTER_ADDR") or hosts[0]
    return Place(rank, len(node_of), _number(env, "SLURM_LOCALID"), address, port, node_of, dict(enumerate(hosts)))


def _in_blocks(sizes: Iterable[int]) -> list[int]:
    return [node for node, size in enumerate(sizes) for _ in range(size)]


def _number(env: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = env.get(name, str(default))
    if not text.isdecimal():
        raise BadEnvironment(f"{name} must be a whole number, not {env.get(name)!r}")
    return int(text)
