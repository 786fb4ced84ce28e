"""Whether a path exists, and whether it is the same one that other nodes see."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path
from typing import Any

_SAMPLE = 1 << 20


class Probe:
    """Every rank tries to create the same marker in a folder. Ranks that then read the same winner share the folder."""

    def __init__(self, path: str, token: str) -> None:
        self.path = Path(path)
        self.marker = self.path / f".zero3-shim-{token}"
        self.marked = False

    def mark(self, rank: int) -> None:
        with contextlib.suppress(OSError, ValueError), self.marker.open("x") as marker:
            self.marked = True
            marker.write(str(rank))

    def unmark(self) -> None:
        if self.marked:
            self.marker.unlink(missing_ok=True)

    def look(self) -> dict[str, Any]:
        found: dict[str, Any] = {"path": str(self.path), "copy": None, "contents": "", "writable": False, "problem": ""}
        try:
            status = self.path.stat()
            if stat.S_ISDIR(status.st_mode):
                with contextlib.suppress(OSError, ValueError):
                    found["copy"] = int(self.marker.read_text())
                writable = os.access(self.path, os.W_OK)
                return found | {"kind": "folder", "writable": writable, "contents": self._listing()}
            return found | {"kind": "file", "contents": self._sample(status)}
        except FileNotFoundError:
            parent = next(folder for folder in self.path.absolute().parents if folder.exists())
            return found | {"kind": "missing", "problem": "missing", "writable": os.access(parent, os.W_OK)}
        except (OSError, ValueError) as error:
            return found | {"kind": "unreadable", "problem": str(getattr(error, "strerror", error)).lower()}

    def _listing(self) -> str:
        names = sorted(name for name in os.listdir(os.fsencode(self.path)) if not name.startswith(b".zero3-shim-"))
        return f"{len(names)} entries, {_digest(b'/'.join(names))}"

    def _sample(self, status: os.stat_result) -> str:
        """Both ends, because a data file may be terabytes long."""
        if not stat.S_ISREG(status.st_mode):
            return "special file"
        with self.path.open("rb") as stream:
            start = stream.read(_SAMPLE)
            stream.seek(max(status.st_size - _SAMPLE, 0))
            return f"{status.st_size} bytes, {_digest(start + stream.read(_SAMPLE))}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
