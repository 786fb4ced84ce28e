"""A varied sample of the sweep. The whole of it is `python scripts/dev/sweep`."""

import importlib
import json
import sys
from pathlib import Path

import pytest

DEV = Path(__file__).parents[2] / "scripts" / "dev"
sys.path += [str(DEV), str(DEV / "sweep")]
sweep = importlib.import_module("sweep.__main__")

# Loads that fail on stock ZeRO-3, experts, state spaces, an encoder, an encoder-decoder, images and sound.
SAMPLE = [
    "rwkv",
    "param2moe",
    "qwen3_moe",
    "mamba2",
    "deberta-v2",
    "marian",
    "switch_transformers",
    "idefics3",
    "audioflamingo3",
]


def rows_in(work):
    return {file.parent.name: json.loads(file.read_text()) for file in work.glob("*/*/row.json")}


def test_a_varied_sample_matches_when_patched(tmp_path):
    code = sweep.main([*SAMPLE, "--work", str(tmp_path), "--runs", "patched"])
    statuses = {name: row["patched"]["train"]["status"] for name, row in rows_in(tmp_path).items()}
    assert statuses == dict.fromkeys(SAMPLE, "ok")
    assert code == 0


def test_the_sweep_resumes_and_writes_the_table(tmp_path):
    arguments = ["pegasus", "musicgen", "--work", str(tmp_path), "--table", str(tmp_path / "table.md")]
    assert sweep.main([*arguments, "--runs", "stock"]) == 0
    (plain,) = tmp_path.glob("*/pegasus/plain.pickle")
    written = plain.stat().st_mtime_ns
    assert sweep.main(arguments) == 0
    assert plain.stat().st_mtime_ns == written

    table = (tmp_path / "table.md").read_text()
    assert "1 of 2 architectures shrink" in table
    assert "| pegasus | seq2seq | load fails in PegasusSinusoidalPositionalEmbedding" in table
    assert "Stock ZeRO-3 matches on 0 of 1. Patched ZeRO-3 matches on 1 of 1." in table
    assert "| musicgen | no small copy trains" in table


@pytest.mark.slow
def test_every_tenth_architecture_matches_in_every_stage(tmp_path):
    assert sweep.main([*sweep.architectures()[::10], "--work", str(tmp_path), "--runs", "patched", "--all-stages"]) == 0
