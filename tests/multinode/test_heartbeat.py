"""The heartbeat on its own, with a thread for each rank."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from local_cluster.hosts import Hosts, wait_until

from zero3_shim.nodes.heartbeat import SUCCESS, Heartbeat, Outcome
from zero3_shim.nodes.place import Place


@pytest.fixture
def port(tmp_path):
    return Hosts(tmp_path).free_port()


def member(rank, size, port, *polls):
    place = Place(rank, size, 0, "127.0.0.1", port, list(range(size)), {rank: f"host{rank}"})
    heartbeat = Heartbeat(place, port, join_timeout=20, silence=20)
    return [heartbeat.agree(poll) for poll in (lambda: SUCCESS, *polls)][-1]


def test_every_one_of_many_ranks_learns_the_cause_and_not_its_consequences(port):
    def rank(number):
        return member(number, 64, port, lambda: Outcome(7, "cause") if number == 41 else Outcome(1, "peer has gone"))

    with ThreadPoolExecutor(64) as pool:
        assert set(pool.map(rank, range(64))) == {Outcome(7, "node 41 (host41): cause")}


def test_a_stray_connection_is_ignored(port):
    def call(data):
        with socket.socket() as stray:
            return stray.connect_ex(("127.0.0.1", port)) == 0 and stray.send(data) >= 0

    with ThreadPoolExecutor() as pool:
        first = pool.submit(member, 0, 2, port)
        for data in (b"", b"GET / HTTP/1.0\r\n\r\n", b'[1]\n{"outcome": [9, ""]}\n'):
            assert wait_until(lambda data=data: call(data), 10)
        assert member(1, 2, port) == first.result() == SUCCESS


def test_two_nodes_with_one_rank(port):
    with ThreadPoolExecutor() as pool:
        [outcome] = set(pool.map(lambda rank: member(rank, 3, port), (0, 1, 1)))
    assert outcome.code == 2 and "--node-rank" in outcome.reason


def test_a_port_that_is_taken(port):
    with socket.create_server(("127.0.0.1", port)):
        assert "Choose another --master-port" in member(0, 2, port).reason
