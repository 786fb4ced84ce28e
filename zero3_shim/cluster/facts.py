"""What one rank reports about itself. Everything here is plain JSON."""

import contextlib
import hashlib
import json
import os
import platform
import re
import socket
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from zero3_shim.nodes.place import Place
from zero3_shim.validate.document import CannotCheck
from zero3_shim.validate.files import Files
from zero3_shim.validate.job import Job
from zero3_shim.validate.launch import Launch, is_launch_config
from zero3_shim.validate.values import is_number, lookup, walk

LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "zero3-shim")
NOT_INSTALLED = "not installed"

_SETTINGS = ("NCCL_", "TORCH_NCCL_", "GLOO_", "TORCH_GLOO_")
_SECRET = re.compile(r"(api_?key|token|secret|password)$", re.IGNORECASE)


def backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()} | {library: _version(library) for library in LIBRARIES}
    if torch.cuda.is_available():
        found["CUDA"] = str(torch.version.cuda or torch.version.hip)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED


def config(file: str) -> dict[str, Any]:
    """Its keys, each with a value that is equal wherever the meaning is; its NVMe folders; or why it is unreadable."""
    try:
        document = Files().open(file)
        values = deepspeed = document.values
        if not document.fault and is_launch_config(document):
            launch = Launch(document, Job())
            values = {key: value for key, value in values.items() if key != "machine_rank"}
            deepspeed = launch.inline_config()
            if launch.written_file:
                document = Files().open(launch.written_file)
                deepspeed = document.values
                values |= deepspeed
    except CannotCheck as error:
        return {"error": str(error), "keys": {}, "nvme": []}
    if document.fault:
        return {"error": f"{document.file}: {document.fault.message}", "keys": {}, "nvme": []}
    keys = {".".join(map(str, path)): value for path, value in walk(values) if not (value and type(value) is dict)}
    offloads = (lookup(deepspeed, f"zero_optimization.offload_{what}") for what in ("param", "optimizer"))
    folders = (each.get("nvme_path") for each in offloads if isinstance(each, Mapping) and each.get("device") == "nvme")
    return {
        "error": "",
        "keys": {key: _comparable(key, value) for key, value in keys.items()},
        "nvme": list(dict.fromkeys(folder for folder in folders if isinstance(folder, str))),
    }


def _comparable(key: str, value: Any) -> str:
    text = json.dumps(_whole_numbers(value), default=str)
    return f"(secret {hashlib.sha256(text.encode()).hexdigest()[:4]})" if _SECRET.search(key) else text


def _whole_numbers(value: Any) -> Any:
    """5e8 and 500000000 mean the same."""
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if is_number(value) and value % 1 == 0 else value


def settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}


def network(place: Place) -> dict[str, Any]:
    up = [name for name, status in psutil.net_if_stats().items() if status.isup]
    addresses = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    route = own_name = ""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(place.address, place.port or 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing; the kernel only picks the route
            route = addresses.get(probe.getsockname()[0], "")
    with contextlib.suppress(OSError):
        own_name = socket.gethostbyname(socket.gethostname())
    return {"interfaces": sorted(set(addresses.values())), "route": route, "own_name": own_name, "stack": _stack()}


def _stack() -> str:
    """Equal for two ranks exactly when they share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def device(place: Place) -> dict[str, Any]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = {"backend": backend(), "count": count, "local_rank": place.local_rank, "model": "cpu", "id": ""}
    if place.local_rank < count:
        gpu = torch.cuda.get_device_properties(place.local_rank)
        found |= {"model": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB", "id": str(getattr(gpu, "uuid", ""))}
    return found
