"""What is known about a run besides its config file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from packaging.version import Version

Frontend = Literal["trainer", "accelerate", "deepspeed"]
FRONTENDS: tuple[Frontend, ...] = ("trainer", "accelerate", "deepspeed")
HUGGING_FACE: tuple[Frontend, ...] = ("trainer", "accelerate")


class Release(NamedTuple):
    """A version without its build tags, comparable with a tuple such as `(0, 14, 3)`."""

    major: int
    minor: int
    micro: int

    @classmethod
    def parse(cls, text: str) -> "Release":
        version = Version(text)
        return cls(version.major, version.minor, version.micro)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.micro}"


# The newest releases that the rules were checked against. They stand in for a library that is not installed.
CURRENT = {"deepspeed": Release(0, 20, 4), "transformers": Release(5, 27, 1), "accelerate": Release(1, 16, 0)}


def installed(library: str) -> Release:
    from importlib import metadata  # slow to import, and not needed when the versions are given

    try:
        return Release.parse(metadata.version(library))
    except metadata.PackageNotFoundError:
        return CURRENT[library]


def has_libaio() -> bool:
    """Whether the header that DeepSpeed's NVMe code is compiled against is in a usual place."""
    prefixes = ("/usr", "/usr/local", os.environ.get("CONDA_PREFIX", "/usr"))
    return any(os.path.exists(f"{prefix}/include/libaio.h") for prefix in prefixes)


@dataclass(frozen=True)
class Job:
    frontend: Frontend = "trainer"
    deepspeed: Release = CURRENT["deepspeed"]
    transformers: Release = CURRENT["transformers"]
    accelerate: Release = CURRENT["accelerate"]
    world_size: int | None = None
    args: Mapping[str, Any] = field(default_factory=dict)  # TrainingArguments; one that is absent is unknown
    mixed_precision: str | None = None  # from an accelerate YAML
    libaio: bool = True
    running: bool = False  # the config is a live one, so an "auto" that is left may still become anything
