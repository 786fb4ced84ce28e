"""Judges the ranks' reports. An error is a difference that breaks the job; a warning is one that may be meant."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from zero3_shim.cluster.table import Table
from zero3_shim.findings import ERROR, NOTE, WARNING

Reports = Mapping[int, Any]  # by rank

_UNSET = "not set"
# Each of these changes what goes over the wire, so both ends must agree. Others, such as interface names, are local.
_MUST_AGREE = re.compile(
    r"NCCL_(ALGO|PROTO|NET|IB_DISABLE|SOCKET_FAMILY|BUFFSIZE|(MIN|MAX)_(NCHANNELS|NRINGS|CTAS)|COLLNET_ENABLE)"
    r"|GLOO_DEVICE_TRANSPORT|TORCH_GLOO_LAZY_INIT"
)


def compare_all(table: Table, reports: Reports) -> None:
    def part(name: str) -> Reports:
        return {rank: report[name] for rank, report in reports.items()}

    _versions(table, part("versions"))
    _config(table, part("config"))
    _settings(table, part("settings"))
    _interfaces(table, reports)
    _devices(table, part("device"))


def _names(reports: Iterable[Mapping[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for report in reports for name in report))


def _column(reports: Reports, name: str, default: str = _UNSET) -> dict[int, str]:
    return {rank: report.get(name, default) for rank, report in reports.items()}


def _versions(table: Table, versions: Reports) -> None:
    for name in _names(versions.values()):
        values = _column(versions, name, "none")
        only_patch_level = name == "Python" and len({value.rpartition(".")[0] for value in values.values()}) == 1
        severity = WARNING if only_patch_level or name == "peft" else ERROR  # the job may not use PEFT
        table.compare(name, values, severity, "version-mismatch", f"Install the same {name} on every node.")


def _config(table: Table, configs: Reports) -> None:
    if errors := {rank: config["error"] for rank, config in configs.items() if config["error"]}:
        message = f"the config cannot be read: {next(iter(errors.values()))}"
        fix = "Put the same file at this path on every node, or keep it in a shared folder."
        table.fault("config", "", errors, ERROR, "config-unreadable", message, fix)
    keys = {rank: config["keys"] for rank, config in configs.items() if rank not in errors}
    names = _names(keys.values())
    differing = [name for name in names if table.split(_column(keys, name))[1]]
    for name in differing:
        severity = WARNING if name.endswith("nvme_path") else ERROR  # each node has its own disk
        table.compare(f"config {name}", _column(keys, name), severity, "config-mismatch", "Use one config everywhere.")
    if not errors and not differing:
        table.fine("config", f"{len(names)} keys, all equal")


def _settings(table: Table, settings: Reports) -> None:
    names = sorted(_names(settings.values()))
    for name in names:
        values = _column(settings, name)
        if name == "NCCL_IB_DISABLE":
            values = _column(settings, name, "0")
        severity = ERROR if _MUST_AGREE.fullmatch(name) else NOTE if "DEBUG" in name else WARNING
        fix = f"Give {name} one value on every node" + ("." if severity == ERROR else ", unless this is meant.")
        table.compare(name, values, severity, "setting-mismatch", fix)
    if not names:
        table.fine("NCCL and gloo settings", "none set")


def _interfaces(table: Table, reports: Reports) -> None:
    routes = {rank: report["network"]["route"] or "unknown" for rank, report in reports.items()}
    table.fine("interface towards node 0", ", ".join(dict.fromkeys(routes.values())))
    apart = len({report["network"]["stack"] for report in reports.values()}) > 1
    for backend, problem_of in (("nccl", _nccl_problem), ("gloo", _gloo_problem)):
        variable = f"{backend.upper()}_SOCKET_IFNAME"
        problems = {
            rank: problem
            for rank, report in reports.items()
            if (problem := problem_of(report["settings"].get(variable, ""), report["network"], apart))
        }
        if problems:
            first = min(problems)
            in_use = any(report["device"]["backend"] == backend for report in reports.values())
            choices = [name for name in reports[first]["network"]["interfaces"] if not (apart and _is_loopback(name))]
            choices = [routes[first]] if routes[first] in choices else choices
            fix = (
                f"Set {variable} to the interface that reaches the other nodes: {' or '.join(choices) or 'none is up'}."
            )
            severity = ERROR if in_use else WARNING
            table.fault(f"{backend} interface", "", problems, severity, "wrong-interface", problems[first], fix)


def _is_loopback(interface: str) -> bool:
    return interface in ("lo", "lo0")


def _gloo_problem(setting: str, network: Mapping[str, Any], apart: bool) -> str:
    names = list(filter(None, setting.split(",")))
    if absent := [name for name in names if name not in network["interfaces"]]:
        return f"GLOO_SOCKET_IFNAME names {absent[0]}, which is absent, down or has no address"
    if apart and any(map(_is_loopback, names)):
        return "GLOO_SOCKET_IFNAME names loopback, which other nodes cannot reach"
    if apart and not names and network["own_name"].startswith("127."):
        return f"gloo would listen on {network['own_name']}, its host name's address, which other nodes cannot reach"
    return ""


def _nccl_problem(setting: str, network: Mapping[str, Any], apart: bool) -> str:
    """The setting lists prefixes. A leading `^` excludes them, and then `=` makes them whole names."""
    if not setting:
        return ""
    exclude, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    names = [name.partition(":")[0] for name in setting.lstrip("^=").split(",") if name]
    chosen = [
        interface
        for interface in network["interfaces"]
        if exclude != any(interface == name if exact else interface.startswith(name) for name in names)
    ]
    if not chosen:
        return f"NCCL_SOCKET_IFNAME={setting} matches no interface that is up"
    if apart and all(map(_is_loopback, chosen)):
        return f"NCCL_SOCKET_IFNAME={setting} matches only loopback, which other nodes cannot reach"
    return ""


def _devices(table: Table, devices: Reports) -> None:
    fix = "A node that falls back to gloo sees no GPU: check its driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
    table.compare("backend", _column(devices, "backend"), ERROR, "device-mismatch", fix)
    with_gpus = {rank: device for rank, device in devices.items() if device["count"]}
    if lacking := {
        rank: f"LOCAL_RANK is {device['local_rank']}, but it sees {device['count']} GPU{'s' * (device['count'] > 1)}"
        for rank, device in with_gpus.items()
        if device["local_rank"] >= device["count"]
    }:
        fix = "Start no more ranks than there are GPUs, and let every rank see all of its node's (no --gpus-per-task)."
        table.fault("a GPU for each rank", "", lacking, ERROR, "too-few-devices", lacking[min(lacking)], fix)
    users = Counter(device["id"] for device in with_gpus.values())
    if twins := {rank: device["id"] for rank, device in with_gpus.items() if device["id"] and users[device["id"]] > 1}:
        fix = "NCCL needs a GPU for each rank. Check that no machine is listed twice, under two names."
        table.fault("a GPU for each rank", "", twins, ERROR, "device-shared", "ranks share a GPU", fix)
    fix = "The job runs at the pace of the slowest device and must fit in the smallest."
    if models := {rank: device["model"] for rank, device in devices.items() if rank not in lacking}:
        table.compare("device", models, WARNING, "device-mismatch", fix)
    if with_gpus:
        counts = {rank: str(device["count"]) for rank, device in with_gpus.items()}
        table.compare("GPUs on a node", counts, WARNING, "device-mismatch", "Check with nvidia-smi that none is lost.")
