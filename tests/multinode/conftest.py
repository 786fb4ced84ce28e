import contextlib
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from local_cluster.hosts import NamespaceHosts, Unavailable, wait_until
from local_cluster.jobs import LAUNCHERS, SERVICES


@pytest.fixture
def hosts():
    # pytest's own folders have names too long for munge's socket.
    with tempfile.TemporaryDirectory(prefix="zero3-hosts-") as folder:
        try:
            made = NamespaceHosts(Path(folder))
        except Unavailable as reason:
            pytest.skip(str(reason))
        with contextlib.closing(made):
            yield made


@pytest.fixture(params=LAUNCHERS)
def launcher(request, hosts):
    """Each launcher's name, with the service that it needs running on the hosts."""
    try:
        SERVICES.get(request.param, lambda hosts: None)(hosts)
    except Unavailable as reason:
        pytest.skip(str(reason))
    return request.param


def _is_handler(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name().startswith(("sshd", "slurmstepd"))


@pytest.fixture
def leftovers(hosts, launcher):
    """Gives the commands that run on the hosts and did not before the test, after waiting up to `seconds` for none."""

    def running():
        # Behind a cut link, the handlers that sshd and slurmd fork for a job wait for their daemon's own timeout.
        everything = {process for node in (0, 1) for process in hosts.processes(node)}
        return {process for process in everything if not _is_handler(process)}

    def find(seconds):
        wait_until(lambda: running() <= before, seconds)
        return [" ".join(process.cmdline())[:150] for process in running() - before]

    before = running()
    return find
