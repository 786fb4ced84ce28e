"""How the file is written. DeepSpeed reads it with hjson, and the Trainer and accelerate with `json.load`."""

from collections.abc import Iterator
from typing import Any

from zero3_shim.findings import ERROR, WARNING
from zero3_shim.validate.document import Quirk, Span
from zero3_shim.validate.edits import Splice
from zero3_shim.validate.files import is_yaml
from zero3_shim.validate.job import HUGGING_FACE
from zero3_shim.validate.rule import Example, Problem, Text, rule
from zero3_shim.validate.schema import schema_of
from zero3_shim.validate.values import ABSENT, KeyPath, as_boolean, as_number, dotted, lookup, quote

_SOUND = """{
  "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": true},
  "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
  "prescale_gradients": false,
  "gradient_clipping": 1.0,
  "train_micro_batch_size_per_gpu": 1
}"""
_NOT_JSON = {
    "bom": ("the file starts with a byte-order mark", "Save the file as UTF-8 without a BOM."),
    "comment": ("JSON has no comments", "Delete the comment."),
    "trailing comma": ("JSON allows no comma after the last item", "Delete the comma."),
    "missing comma": ("a comma is missing", "Add the comma."),
    "literal": ("JSON does not spell this value so", ""),
    "quotes": ("JSON needs double quotes around text, and escapes for tabs in it", "Write a JSON value here."),
    "braces": ("the settings are not inside { and }", "Put { before the first and } after the last."),
}


def _edit(quirk: Quirk) -> Splice | None:
    return None if quirk.strict is None else Splice(quirk.span, quirk.strict)


@rule(ERROR, Example(_SOUND[:-1].rstrip()), _SOUND, subject="text", symptom="Expecting ',' delimiter")
def unreadable_file(text: Text) -> Iterator[Problem]:
    """No front end can read the file.

    It is empty, cut short, not UTF-8, or broken in a way that leaves its meaning in doubt. Nothing else in it is
    checked until this is mended.
    """
    if fault := text.document.fault:
        yield Problem((), f"{fault.message}, so the run stops as it starts", fault.fix, span=fault.span)


@rule(
    ERROR,
    Example(_SOUND.replace("1.0,", "1.0,  // as in the paper")),
    _SOUND,
    subject="text",
    symptom="Expecting property name",
    frontends=HUGGING_FACE,
)
def not_strict_json(text: Text) -> Iterator[Problem]:
    """The Trainer and accelerate read strict JSON only.

    DeepSpeed by itself accepts comments, trailing commas, a byte-order mark and unquoted keys, so such files
    circulate. `json.load` refuses them, and Python's `True`, `False` and `None` as well.
    """
    reader = "the Trainer" if text.job.frontend == "trainer" else "accelerate"
    for quirk in text.document.quirks:
        if quirk.kind in _NOT_JSON:
            what, fix = _NOT_JSON[quirk.kind]
            fix = f"Write {quirk.strict}." if quirk.strict and quirk.kind in ("literal", "quotes") else fix
            yield Problem(quirk.path, f"{what}, so {reader} stops with JSONDecodeError", fix, _edit(quirk), quirk.span)


@rule(
    ERROR,
    Example(_SOUND.replace("false", "False"), "deepspeed"),
    _SOUND,
    subject="text",
    symptom="pre-scale gradients is not yet supported",
    frontends=("deepspeed",),
)
def hjson_misreads(text: Text) -> Iterator[Problem]:
    """DeepSpeed reads a value that is not JSON as text, up to the end of its line.

    `False,` becomes the string "False,", which some keys refuse and the others take for true. Whatever follows on the
    line, a closing brace included, is swallowed. This is a warning where the string happens to mean the same.
    """
    document = text.document
    suspects = [quirk for quirk in document.quirks if quirk.kind in ("literal", "quotes", "missing comma")]
    if not suspects and "NaN" not in document.text and "Infinity" not in document.text:
        return
    import hjson

    try:
        read = hjson.loads(document.text)
    except (ValueError, IndexError, OverflowError) as error:
        at = min(getattr(error, "pos", 0), len(document.text))
        for quirk in [quirk for quirk in suspects if quirk.kind == "literal"] or suspects[:1]:
            message = "DeepSpeed takes the rest of this line for text, and then cannot parse the file"
            yield Problem(quirk.path, message, f"Write {quirk.strict or 'a JSON value'}.", _edit(quirk), quirk.span)
        if not suspects:
            yield Problem((), f"DeepSpeed cannot parse the file: {error}", "Write strict JSON.", span=Span(at, at))
        return
    by_path = {quirk.path: quirk for quirk in suspects if quirk.kind != "missing comma"}
    for path, meant, got in _misread(document.values, read, ()):
        found = by_path.get(path) or by_path.get((*path, "0"))
        key = schema_of(text.job.deepspeed).keys.get(path)
        yield Problem(
            path,
            f"DeepSpeed reads {dotted(path)} as {quote(got)}, not as {quote(meant)}",
            f"Write {quote(meant)}." if meant == meant else "Write a finite number.",
            _edit(found) if found else None,
            severity=WARNING if key is None or _means_the_same(meant, got, key.checked) else None,
        )


def _misread(meant: Any, got: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(meant, dict) and isinstance(got, dict):
        for key in meant:
            yield from _misread(meant[key], lookup(got, (key,)), (*path, key))
    elif got is not ABSENT and meant != got:  # a key that is absent was swallowed by one that is reported
        yield path, meant, got


def _means_the_same(meant: Any, got: Any, converted: bool) -> bool:
    if converted:
        return (as_boolean(got) if isinstance(meant, bool) else as_number(got)) == meant and meant is not None
    return meant is True and isinstance(got, str) and got.rstrip(", \t").lower() == "true"


@rule(
    ERROR,
    Example(_SOUND.replace("1.0,", '1.0,\n  "gradient_clipping": 0.5,'), "deepspeed"),
    _SOUND,
    subject="text",
    symptom="Duplicate keys",
)
def duplicate_key(text: Text) -> Iterator[Problem]:
    """A key is given twice in one block.

    DeepSpeed by itself refuses the file. The Trainer and accelerate keep the last copy without a word, and a second
    `zero_optimization` drops the whole of the first; there it is a warning.
    """
    refused = text.job.frontend == "deepspeed" and not is_yaml(text.document.file)
    for quirk in text.document.quirks:
        if quirk.kind == "duplicate":
            effect = "DeepSpeed refuses the file" if refused else "this copy silently replaces the earlier one"
            yield Problem(
                quirk.path,
                f"{dotted(quirk.path)} is given twice: {effect}",
                "Merge the two into one.",
                span=quirk.span,
                severity=None if refused else WARNING,
            )
