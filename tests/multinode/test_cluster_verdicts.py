"""The judgements that two CPU hosts cannot show: more nodes, and GPUs. The reports here are made up."""

import pytest

from zero3_shim.cluster import facts
from zero3_shim.cluster.comparisons import compare_all
from zero3_shim.cluster.table import Table
from zero3_shim.nodes.place import BadEnvironment, Place, locate


def judge(change, nodes=3, ranks_per_node=2):
    """The findings after `change(rank, report)` has altered the reports of a sound GPU cluster."""
    node_of = [rank // ranks_per_node for rank in range(nodes * ranks_per_node)]
    reports = {}
    for rank, node in enumerate(node_of):
        reports[rank] = {
            "versions": {"Python": "3.11.7", "torch": "2.13.0", "NCCL": "2.27.3"},
            "config": {"error": "", "keys": {"zero_optimization.stage": "3"}},
            "settings": {},
            "network": {"interfaces": ["ib0", "lo"], "route": "ib0", "own_name": "10.0.0.1", "stack": node},
            "device": {"backend": "nccl", "count": 2, "local_rank": rank % 2, "model": "H100", "id": f"gpu{rank}"},
        }
        change(rank, reports[rank])
    table = Table(Place(0, len(node_of), 0, "a", 1, node_of, {node: f"host{node}" for node in node_of}))
    compare_all(table, reports)
    assert "\x1b" not in str(table)
    return [(finding.severity, finding.code, finding.message.partition(":")[0]) for finding in table.findings]


def on_node(node, part, **values):
    return lambda rank, report: report[part].update(values) if rank // 2 == node else None


@pytest.mark.parametrize(
    ("part", "values", "expected"),
    [
        ("versions", {"torch": "2.12.0"}, [("error", "version-mismatch")]),
        ("versions", {"NCCL": "2.21.5"}, [("error", "version-mismatch")]),
        ("versions", {"Python": "3.12.1"}, [("error", "version-mismatch")]),
        ("versions", {"Python": "3.11.9"}, [("warning", "version-mismatch")]),
        ("settings", {"NCCL_PROTO": "\x1b[2J"}, [("error", "setting-mismatch")]),
        ("device", {"model": "A100"}, [("warning", "device-mismatch")]),
        ("device", {"id": "one"}, [("error", "device-shared")]),
        (
            "device",
            {"backend": "gloo", "count": 0, "model": "cpu", "id": ""},
            [("error", "device-mismatch"), ("warning", "device-mismatch")],
        ),
    ],
)
@pytest.mark.parametrize("node", [0, 2])
def test_the_minority_is_the_odd_one_out(node, part, values, expected):
    assert judge(on_node(node, part, **values)) == [(*each, f"node {node} (host{node})") for each in expected]


def test_a_node_that_has_lost_a_gpu():
    assert judge(on_node(1, "device", count=1)) == [
        ("error", "too-few-devices", "rank 3 on node 1 (host1)"),
        ("warning", "device-mismatch", "node 1 (host1)"),
    ]


@pytest.mark.parametrize(
    ("setting", "sound"),
    [
        *((setting, True) for setting in ("ib", "=ib0", "eth,ib", "^lo,docker", "^=ib")),
        *((setting, False) for setting in ("eth0", "=ib", "lo", "^ib")),
    ],
)
def test_nccl_interface_patterns(setting, sound):
    findings = judge(lambda rank, report: report["settings"].update(NCCL_SOCKET_IFNAME=setting))
    assert [finding[:2] for finding in findings] == ([] if sound else [("error", "wrong-interface")])


@pytest.mark.parametrize(("backend", "severity"), [("gloo", "error"), ("nccl", "warning")])
def test_a_host_name_that_resolves_to_loopback(backend, severity):
    def change(rank, report):
        report["device"]["backend"] = backend
        on_node(1, "network", own_name="127.0.1.1")(rank, report)

    assert judge(change) == [(severity, "wrong-interface", "node 1 (host1)")]


def test_many_odd_nodes_are_counted_and_not_all_listed():
    [(_, _, who)] = judge(lambda rank, report: report["versions"].update(torch=str(rank < 200)), nodes=512)
    assert who.endswith("node 7 (host7) and 92 more")


def test_an_accelerate_config_is_compared_with_its_json_and_without_the_machine_rank(tmp_path):
    (tmp_path / "ds.json").write_bytes(b'\xef\xbb\xbf{\r\n"zero_optimization": {"stage": 3,},\r\n}')
    yaml = (
        f"machine_rank: 1\ndistributed_type: DEEPSPEED\ndeepspeed_config: {{deepspeed_config_file: {tmp_path}/ds.json}}"
    )
    (tmp_path / "launch.yaml").write_text(yaml)
    keys = facts.config(str(tmp_path / "launch.yaml"))["keys"]
    assert keys["zero_optimization.stage"] == "3" and "machine_rank" not in keys


@pytest.mark.parametrize("data", [b"", b'{"a": ', b"\xff\xfe\0", b"[1]"])
def test_a_broken_config_is_reported(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    assert "ds.json" in facts.config(str(tmp_path / "ds.json"))["error"]


def test_uneven_nodes_under_srun_without_scontrol(monkeypatch):
    monkeypatch.setenv("PATH", "")
    step = {"STEP_NUM_TASKS": 5, "STEP_TASKS_PER_NODE": "2(x2),1", "STEP_NODELIST": "n[1-3]", "JOB_ID": 12345}
    env = {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": 4, "NODEID": 2, "LOCALID": 0}).items()}
    place = locate(env | {"MASTER_ADDR": "n1"})
    assert (place.node_of, place.port, place.variables()["LOCAL_WORLD_SIZE"]) == ([0, 0, 1, 1, 2], 20345, "1")
    with pytest.raises(BadEnvironment, match="set MASTER_ADDR"):
        locate(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "WORLD_SIZE is only 2"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR is not"),
    ],
)
def test_a_bad_environment(env, message):
    with pytest.raises(BadEnvironment, match=message):
        locate(env)
