"""Judges what each rank found at a path. `seen` holds `Probe.look()` by rank."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from zero3_shim.cluster.table import Table
from zero3_shim.findings import ERROR, WARNING

Seen = Mapping[int, Mapping[str, Any]]


def compare_path(table: Table, seen: Seen, must_be_shared: bool) -> None:
    path = seen[min(seen)]["path"]
    check = f"path {path}"
    if problems := {rank: found["problem"] for rank, found in seen.items() if found["problem"]}:
        message = f"{path}: {problems[min(problems)]}"
        table.fault(check, "", problems, ERROR, "path-missing", message, "Create, copy or mount it there.")
        return
    described = {rank: f"{found['kind']}, {found['contents']}" for rank, found in seen.items()}
    copies = {found["copy"] for found in seen.values()}
    if any(found["kind"] == "file" for found in seen.values()):
        table.compare(check, described, ERROR, "path-differs", "Copy the same file to every node.")
    elif copies == {None}:
        described = {rank: f"read-only {text}" for rank, text in described.items()}  # no marker could be left in it
        severity = ERROR if must_be_shared else WARNING
        table.compare(check, described, severity, "path-differs", "Mount the same folder on every node.")
    elif len(copies) == 1:
        _shared_folder(table, check, seen)
    elif must_be_shared:
        _, odd = table.split({rank: str(found["copy"]) for rank, found in seen.items()})
        message = f"{path} is not the folder that {table.place.name(seen.keys() - odd.keys())} sees"
        fix = "Mount one folder on every node. If each node is meant to have its own, pass it as --local-path."
        table.fault(check, "", dict.fromkeys(odd, "not shared"), ERROR, "path-not-shared", message, fix)
    else:
        described = {rank: f"local {text}" for rank, text in described.items()}
        table.compare(check, described, WARNING, "path-differs", "Check that each node's copy is complete.")


def _shared_folder(table: Table, check: str, seen: Seen) -> None:
    if read_only := {rank: "read-only" for rank, found in seen.items() if not found["writable"]}:
        fix = "Saving a checkpoint there would fail. Mount it for writing."
        table.fault(check, "shared folder", read_only, WARNING, "path-read-only", "the folder is read-only", fix)
    else:
        table.fine(check, "shared folder")


def compare_nvme(table: Table, seen: Seen) -> None:
    path = seen[min(seen)]["path"]
    check = f"NVMe folder {path}"
    missing = {rank: "missing" for rank, found in seen.items() if found["kind"] == "missing"}
    unusable = {
        rank: found["problem"] or ("not writable" if found["kind"] == "folder" else "not a folder")
        for rank, found in seen.items()
        if not found["writable"]
    }
    sharers = Counter(copy for _, copy in {(table.place.node_of[rank], found["copy"]) for rank, found in seen.items()})
    if unusable:
        message = f"{seen[min(unusable)]['path']} cannot be written to"
        table.fault(
            check, "", unusable, ERROR, "nvme-unusable", message, "Mount the disk, and give this user a folder."
        )
    elif missing:
        message = f"{seen[min(missing)]['path']} is missing, so DeepSpeed would make it on whichever disk is there"
        severity = WARNING if len(missing) == len(seen) else ERROR
        table.fault(check, "", missing, severity, "nvme-missing", message, "Mount the NVMe disk and make the folder.")
    elif shared := {rank: "shared" for rank, found in seen.items() if sharers[found["copy"]] > 1}:
        message = "the NVMe folder is shared between nodes, so every swap would cross the network"
        table.fault(check, "", shared, WARNING, "nvme-shared", message, "Point nvme_path at each node's own disk.")
    else:
        table.fine(check, "local to each node")
