"""The files of one run of the validator. Edits stay in memory until they are saved."""

import contextlib
import os
from pathlib import Path

from zero3_shim.validate.document import MAX_BYTES, CannotCheck, Document, Fault, Span
from zero3_shim.validate.json_reader import read_json

_UNDECODABLE = "surrogateescape"  # keeps bytes that are not UTF-8, for `parse` to report


def is_yaml(file: str) -> bool:
    return file.lower().endswith((".yaml", ".yml"))


def parse(file: str, text: str) -> Document:
    """A document whose `fault` is set when no front end could read it. Raises CannotCheck past a limit."""
    document = Document(file, text)
    try:
        _require_utf8(text)
        if is_yaml(file):
            from zero3_shim.validate.yaml_reader import read_yaml  # PyYAML is slow to import

            read_yaml(document)
        else:
            read_json(document)
    except Fault as fault:
        return Document(file, text, fault=fault)
    return document


def _require_utf8(text: str) -> None:
    try:
        text.encode()
        at = text.find("\0")
    except UnicodeEncodeError as error:
        at = error.start
    if at >= 0:
        message = "the file is not UTF-8 text: it is binary, or saved in another encoding such as UTF-16"
        raise Fault(message, "Check that this is the right file, and save it as UTF-8.", Span(at, at))


class Files:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by real path, so that two names for one file share their edits
        self._original: dict[str, str] = {}
        self._current: dict[str, str] = {}

    def open(self, file: str) -> Document:
        try:
            real = os.path.realpath(file)
            if real not in self._current:
                self._original[real] = self._current[real] = _read(file)
                self._names[real] = file
            return parse(
                self._names[real] if is_yaml(self._names[real]) == is_yaml(file) else file, self._current[real]
            )
        except OSError as error:
            raise CannotCheck(f"{file}: {error.strerror}") from None
        except CannotCheck as error:
            raise CannotCheck(f"{file}: {error}") from None

    def update(self, file: str, text: str) -> None:
        self._current[os.path.realpath(file)] = text

    def changes(self) -> list[tuple[str, str, str]]:
        """Each edited file's name, old text and new text."""
        texts = ((name, self._original[real], self._current[real]) for real, name in self._names.items())
        return [(name, old, new) for name, old, new in texts if old != new]


def _read(file: str) -> str:
    with open(file, "rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise CannotCheck(f"larger than {MAX_BYTES >> 20} MiB, which is the limit")
    return data.decode(errors=_UNDECODABLE)


def save(file: str, text: str) -> None:
    """Replaces the file in one step, through any symbolic link, with its mode and owner kept."""
    import tempfile

    target = Path(file).resolve()
    if not target.is_file() or not os.access(target, os.W_OK):
        raise CannotCheck(f"{file}: not fixed, because it is not a writable file")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".zero3-shim-") as folder:
            draft, status = Path(folder, target.name), target.stat()
            with draft.open("wb") as stream:
                stream.write(text.encode())
                stream.flush()
                os.fsync(stream.fileno())
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(draft, status.st_uid, status.st_gid)
            draft.chmod(status.st_mode)
            draft.replace(target)
    except OSError as error:
        raise CannotCheck(f"{file}: not fixed: {error.strerror}") from None
