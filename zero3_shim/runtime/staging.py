"""A hidden folder inside the target of a save, whose files replace the target's only once all are written."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import torch.distributed as dist

_WEIGHT_FILE = re.compile(
    r"(?:pytorch_)?((?:adapter_)?model)(.*?)(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)(?:\.index(.*)\.json)?"
)


class Staging:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        prefix = f".unfinished-save-{dist.get_rank()}-"
        for leftover in folder.glob(f"{prefix}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.folder, self.name = folder, Path(tempfile.mkdtemp(prefix=prefix, dir=folder)).name
        self.path = folder / self.name / folder.name  # the name is the default repository for `push_to_hub`
        self.path.mkdir()
        self._half_published = False
        if (folder / "README.md").exists():  # PEFT updates the model card that it finds
            shutil.copy(folder / "README.md", self.path)

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *error: object) -> None:
        if not self._half_published:  # then it holds the only copy of the files that were not moved
            shutil.rmtree(self.folder / self.name, ignore_errors=True)

    def publish(self) -> None:
        written = [path.relative_to(self.path) for path in self.path.rglob("*") if path.is_file()]
        indexes = [path for path in written if ".index" in path.name]
        self._half_published = True
        for index in indexes:  # without it, a mixture of old and new shards cannot be loaded
            (self.folder / index).unlink(missing_ok=True)
        for path in sorted(written, key=indexes.__contains__):
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.path / path, self.folder / path)
        self._half_published = False
        # An older single file would be loaded in preference to new shards.
        replaced = {_weights_name(path) for path in written if path.parent == Path()} - {None}
        for old in self.folder.iterdir():
            if Path(old.name) not in written and _weights_name(old) in replaced:
                old.unlink(missing_ok=True)


def _weights_name(path: Path) -> tuple[str, ...] | None:
    """What the files of one model, variant and format have in common."""
    match = _WEIGHT_FILE.fullmatch(path.name)
    if match is None or not re.fullmatch(r"(\..+)?", match[2]):
        return None
    return match[1], match[2] or match[3] or "", "bin" if ".bin" in path.name else "safetensors"
