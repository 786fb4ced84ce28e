"""The sweep's results as the compatibility page."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

Row = Mapping[str, Any]

_PAGE = """# Compatibility

Every architecture in transformers {transformers} with a causal, seq2seq, masked, sequence-classification or image-text
head, shrunk and [rehearsed](rehearsal.md) on 2 simulated ranks, with DeepSpeed {deepspeed} and torch {torch}.
The stages are: {stages}. "ok" means that losses and weights match plain PyTorch in fp32.
The patched run loads with `zero3_shim.from_pretrained`.

{totals}

[The sweep](rehearsal.md#the-sweep) writes this page:

```bash
python scripts/dev/sweep --table docs/compatibility.md
```

## Rehearsed

| Architecture | Head | Stock ZeRO-3 | Patched | Not covered |
|---|---|---|---|---|
{rehearsed}

## Not rehearsed

These start from transformers' default config. A checkpoint's own config may shrink where the default does not.

| Architecture | Reason |
|---|---|
{left_out}
"""


def first_fault(stages: Row) -> str:
    """Empty if every stage matched."""
    for stage, verdict in stages.items():
        if verdict["status"] not in ("ok", "n/a"):
            where = f" in {verdict['module']}" if verdict["module"] else ""
            return f"{stage} {verdict['status']}{where}: {verdict['message']}"
    return ""


def in_brief(row: Row) -> str:
    runs = [f"{run}: {first_fault(row[run]) or 'ok'}" for run in ("stock", "patched") if run in row]
    return row.get("reason") or "; ".join(runs)


def totals(rows: Sequence[Row]) -> str:
    shrunk = [row for row in rows if "reason" not in row]
    text = f"{len(shrunk)} of {len(rows)} architectures shrink and train in plain PyTorch."
    for run in ("stock", "patched"):
        if played := [row[run] for row in shrunk if run in row]:
            text += f" {run.capitalize()} ZeRO-3 matches on {sum(not first_fault(s) for s in played)} of {len(played)}."
    if widened := sum(any(note.startswith("rounding") for note in row["notes"]) for row in shrunk):
        text += f" For {widened} of them rounding forced a wider tolerance."
    return text


def page(rows: Sequence[Row], stages: Sequence[str]) -> str:
    rehearsed = [
        _line(row["name"], row["task"], _outcome(row.get("stock")), _outcome(row.get("patched")), _not_covered(row))
        for row in rows
        if "reason" not in row
    ]
    left_out = [_line(row["name"], _shortened(row["reason"], 190)) for row in rows if "reason" in row]
    return _PAGE.format(
        **{library: version(library).partition("+")[0] for library in ("transformers", "deepspeed", "torch")},
        stages=", ".join(stages),
        totals=totals(rows),
        rehearsed="\n".join(rehearsed),
        left_out="\n".join(left_out),
    )


def _outcome(stages: Row | None) -> str:
    if stages is None:
        return "not run"
    return _shortened(re.sub(r": the ranks wait.*|, which on NCCL.*|rank \d: ", "", first_fault(stages)), 130) or "ok"


def _not_covered(row: Row) -> str:
    return "; ".join([*row["notes"], *(f"{stage} fails without ZeRO-3" for stage in row["fails_plainly"])])


def _shortened(text: str, width: int) -> str:
    text = re.sub(r"https?://\S+|(?<!\w)/\S+/\S+", "...", text)
    return text if len(text) <= width else text[: width - 3] + "..."


def _line(*cells: str) -> str:
    return "| " + " | ".join(re.sub(r"([|<*])", r"\\\1", cell) for cell in cells) + " |"
