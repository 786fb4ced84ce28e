"""sshd and Slurm on the two hosts. They listen only there, and keep their keys and state in the hosts' folder."""

import os
import shutil
import subprocess
from pathlib import Path

from local_cluster.hosts import SEARCH_PATH, Hosts, NamespaceHosts, Unavailable, require, wait_until

_CPUS = 4  # as Slurm is told, whatever the machine has


def start_ssh(hosts: Hosts) -> None:
    require(openssh_server="sshd", openssh_client="ssh ssh-keygen", pdsh="pdsh")
    folder = _state_folder(hosts, "ssh")
    assert isinstance(hosts, NamespaceHosts)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"{','.join(hosts.names)} {(folder / 'host.pub').read_text()}")
    client = _write(
        folder / "ssh_config",
        f"IdentityFile {folder}/user",
        "IdentitiesOnly yes",
        f"UserKnownHostsFile {folder}/known_hosts",
    )
    passed = ("DS_ACCELERATOR", "OMP_NUM_THREADS", "HF_HOME", "HF_HUB_OFFLINE", "TMPDIR")
    server = _write(
        folder / "sshd_config",
        f"HostKey {folder}/host",
        f"AuthorizedKeysFile {folder}/user.pub",
        "AuthenticationMethods publickey",
        "StrictModes no",
        "PidFile none",
        f"SetEnv HOME={folder} " + " ".join(f"{name}={hosts.env[name]}" for name in passed),
    )
    # sshd insists on /run/sshd. Only the host sees this mount.
    script = '[ -d /run/sshd ] || { mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd; } && exec "$@"'
    sshd = [shutil.which("sshd", path=SEARCH_PATH), "-D", "-e", "-f", server]
    for node, address in enumerate(hosts.addresses):
        command = ["bash", "-c", script, "sshd", *sshd, "-o", f"ListenAddress={address}"]
        hosts.start(node, command, folder / "log")
    hosts.env["PDSH_SSH_ARGS_APPEND"] = f"-F {client}"
    for name in hosts.names:
        _await(hosts, "sshd", folder, ["ssh", "-F", client, "-o", "BatchMode=yes", name, "true"])


def start_slurm(hosts: Hosts) -> None:
    require(munge="munged", slurmctld="slurmctld", slurmd="slurmd", slurm_client="sbatch srun scontrol sinfo scancel")
    folder = _state_folder(hosts, "slurm")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    config = _write(
        folder / "slurm.conf",
        "ClusterName=local",
        f"SlurmctldHost={hosts.names[0]}",
        "SlurmUser=root",
        f"AuthInfo=socket={folder}/munge.socket",
        f"StateSaveLocation={folder}/state",
        f"SlurmdSpoolDir={folder}/spool-%n",
        f"SlurmctldPidFile={folder}/slurmctld.pid",
        f"SlurmdPidFile={folder}/slurmd-%n.pid",
        "ProctrackType=proctrack/linuxproc",
        "TaskPlugin=task/none",
        "MpiDefault=none",
        "MailProg=/bin/true",
        "SelectType=select/cons_tres",
        "SchedulerParameters=batch_sched_delay=0",
        "SlurmdParameters=config_overrides",
        f"NodeName={','.join(hosts.names)} CPUs={_CPUS}",
        "PartitionName=all Nodes=ALL Default=YES State=UP",
    )
    hosts.env["SLURM_CONF"] = str(config)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    hosts.start(0, munged, folder / "log")
    _await(hosts, "munged", folder, ["test", "-S", folder / "munge.socket"])
    hosts.start(0, ["slurmctld", "-D"], folder / "log")
    for node in range(2):
        hosts.start(node, ["slurmd", "-D"], folder / "log")
    _await(hosts, "Slurm", folder, ["bash", "-c", '[ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]'])


def _state_folder(hosts: Hosts, service: str) -> Path:
    if not isinstance(hosts, NamespaceHosts):
        raise Unavailable(f"{service} is started only inside network namespaces")
    (hosts.folder / service).mkdir()
    return hosts.folder / service


def _write(file: Path, *lines: str) -> Path:
    file.write_text("\n".join(lines) + "\n")
    return file


def _await(hosts: Hosts, service: str, folder: Path, probe: list) -> None:
    if not wait_until(lambda: hosts.run(0, *probe).returncode == 0, 20):
        raise RuntimeError(f"{service} did not start:\n{(folder / 'log').read_text()[-2000:]}")
