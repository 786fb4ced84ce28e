"""Starts a job on the two hosts the way that a user of each launch script would."""

import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from local_cluster.hosts import Hosts
from local_cluster.services import start_slurm, start_ssh

SCRIPTS = Path(__file__).parent.parent
LAUNCHERS = ("deepspeed-no-ssh", "torchrun", "accelerate", "deepspeed-ssh", "slurm")
SERVICES = {"deepspeed-ssh": start_ssh, "slurm": start_slurm}
# `sbatch --wait` looks only every 32 seconds. The job's record gives its exit code and signal as CODE:SIGNAL.
_SUBMIT_AND_WAIT = r"""
job=$(sbatch --parsable "$@") || exit
while record=$(scontrol show job "$job") && [[ $record =~ JobState=(PENDING|RUNNING) ]]; do sleep 0.5; done
[[ $record =~ \ ExitCode=([0-9]+):([0-9]+) ]] || exit 1
((BASH_REMATCH[1] == 0)) || exit "${BASH_REMATCH[1]}"
[[ ${BASH_REMATCH[2]} == 0 && $record == *JobState=COMPLET* ]]
"""


@dataclass
class Job:
    processes: list[subprocess.Popen]  # one for each node that the script was run on
    logs: list[Path]

    def wait(self, seconds: float) -> list[int]:
        deadline = time.monotonic() + seconds
        try:
            return [process.wait(max(deadline - time.monotonic(), 0)) for process in self.processes]
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the job was still running after {seconds:g} s:\n{self.output}") from None

    @property
    def output(self) -> str:
        return "".join(log.read_text(errors="replace") for log in self.logs)


def start_job(
    hosts: Hosts,
    launcher: str,
    arguments: Sequence[object],
    ranks_per_node: int = 1,
    *,
    scripts: Path = SCRIPTS,
    cwd: Path | None = None,
    nodes: Sequence[int] = (0, 1),
    env_by_node: Mapping[int, Mapping[str, str]] = {},
) -> Job:
    """`arguments` are the options that all the scripts take, then `--` and the command."""
    folder = Path(tempfile.mkdtemp(prefix=f"{launcher}-", dir=hosts.folder))
    hostfile = folder / "hostfile"
    hostfile.write_text("".join(f"{name} slots={ranks_per_node}\n" for name in hosts.names))
    script = scripts / f"launch_{launcher.partition('-')[0]}.sh"
    port = ["--master-port", hosts.free_port()]
    sizes = ["--nodes", 2, "--gpus-per-node", ranks_per_node, "--master-addr", hosts.names[0]]
    if launcher == "slurm":
        output = ["--output", folder / "0.log", "--open-mode=append"]
        request = ["--nodes", 2, "--ntasks-per-node", ranks_per_node, *output]
        commands = {0: ["bash", "-c", _SUBMIT_AND_WAIT, "sbatch", *request, script]}
    elif launcher == "deepspeed-ssh":
        commands = {0: [script, "--hostfile", hostfile, *port]}
    else:
        layout = ["--hostfile", hostfile, "--no-ssh"] if launcher == "deepspeed-no-ssh" else sizes
        commands = {node: [script, *layout, "--node-rank", node, *port] for node in nodes}
    logs = {node: folder / f"{node}.log" for node in commands}
    processes = [
        hosts.start(node, [*command, *arguments], logs[node], env_by_node.get(node, {}), cwd)
        for node, command in commands.items()
    ]
    return Job(processes, list(logs.values()))
