"""The README's quick start, with a tiny model in place of the one that it downloads."""

import os
import subprocess
from pathlib import Path

import torch
import transformers
from harness import VOCABULARY, seeded, tiny_lm
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[1]


def test_the_quick_start(tmp_path):
    words = Tokenizer(models.WordLevel({chr(48 + index): index for index in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    seeded(tiny_lm).save_pretrained(tmp_path / "tiny")

    command = [ROOT / "scripts/quickstart.sh", "--model", tmp_path / "tiny"]
    environment = os.environ | {"OUTPUT": str(tmp_path / "output")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "All checks passed." in result.stdout and "The assert statement" in result.stdout
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("tiny", "output"))
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])
