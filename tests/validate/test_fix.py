"""--fix and --diff."""

import os
import subprocess

import pytest
from checking import BAD, config_text, saved, validate

GATHER = '"stage3_gather_16bit_weights_on_model_save": true'
CLEAN = config_text({"bf16.enabled": "auto"})
# Each is what a user wrote in place of the first piece of CLEAN.
MISTAKES = {
    "quoted stage": ('"stage": 3', '"stage": "3"'),
    "python boolean": ("true", "True"),
    "trailing comma": ("true", "true,"),
    "missing comma": ("3,", "3"),
    "comment after": ("3,", "3,  // ZeRO"),
    "comment line": ('  "bf16"', '  # precision\n  "bf16"'),
    "bom": ("{", "\ufeff{"),
    "single quotes": ('"bf16"', "'bf16'"),
    "no gather": (f",\n    {GATHER}", ""),
    "auto gather": (GATHER, GATHER.replace("true", '"auto"')),
    "old gather": ("16bit", "fp16"),
    "last keys": ('"enabled": "auto"', '"enabled": "auto",\n    "loss_scale": 0,\n    "hysteresis": 2'),
    "first key": ('"enabled"', '"loss_scale": 0,\n    "enabled"'),
    "same line": ('"enabled"', '"loss_scale": 0, "enabled"'),
    "removed block": ('  "bf16"', '  "amp": {\n    "enabled": false\n  },\n  "bf16"'),
    "unfilled auto": ("3,", '3,\n    "sub_group_size": "auto",'),
}
LAYOUTS = {"lf": lambda text: text, "crlf and tabs": lambda text: text.replace("\n", "\r\n").replace("  ", "\t")}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("right", "wrong"), MISTAKES.values(), ids=MISTAKES)
def test_a_fix_keeps_every_other_byte(right, wrong, layout, tmp_path):
    file = saved(tmp_path, layout(CLEAN.replace(right, wrong, 1)))
    assert "[*]" in validate(file).out
    assert validate(file, "--fix", "--strict").status == 0
    assert file.read_bytes() == layout(CLEAN).encode()


def test_deepspeed_s_own_dialect_is_kept(tmp_path):
    text = "\ufeff# größe\n" + (BAD / "prefetch-fraction.json").read_text().replace("2e-05", "2.0E-5, // ours")
    file = saved(tmp_path, text)
    assert validate(file, "--fix", "--frontend", "deepspeed").status == 0
    assert file.read_bytes() == text.replace("943718.4", "943718").encode()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("offload-device-auto.json", ""),
        ("clipping-missing.json", "--arg max_grad_norm=0.3"),
        ("trainer-lr-mismatch.json", "--arg learning_rate=1e-4"),
        ("offload-clip-device.json", "--deepspeed-version 0.14.2"),
        ("fp16-and-bf16.json", "--frontend deepspeed"),
        ("top-level-typo.json", "--frontend deepspeed"),
        ("truncated-json.json", ""),
        ("yaml-nvme-no-path.yaml", ""),
    ],
)
def test_what_would_change_the_training_is_left_to_the_user(name, options, tmp_path):
    file = saved(tmp_path, (BAD / name).read_bytes(), name)
    assert validate(file, "--fix", "--strict", *options.split()).status == 1
    assert file.read_bytes() == (BAD / name).read_bytes()


def test_a_file_with_a_key_twice_is_not_edited(tmp_path):
    text = CLEAN.replace('"enabled"', '"loss_scale": 0, "loss_scale": 1, "enabled"')
    file = saved(tmp_path, text)
    assert validate(file, "--fix").status == 1
    assert file.read_text() == text


def test_diff_writes_nothing_and_applies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right = CLEAN.rstrip().replace("\n", "\r\n")
    wrong = right.replace('"stage": 3', '"stage": "3"')[:-3] + ",\r\n}"
    file = saved(tmp_path, wrong)
    result = validate(file.name, "--diff")
    assert (result.status, file.read_bytes()) == (1, wrong.encode())
    subprocess.run(["git", "apply", "-p0", "-"], input=result.out.encode(), check=True)
    assert file.read_bytes() == right.encode()


def test_a_link_and_the_mode_survive(tmp_path):
    target = saved(tmp_path, {"zero_optimization.stage": "3"})
    target.chmod(0o640)
    link = tmp_path / "link.json"
    link.symlink_to(target)
    assert validate(link, target, "--fix").status == 0
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == (config_text(), 0o640)


def test_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    file = saved(tmp_path, {"zero_optimization.stage": "3"})
    before = file.read_bytes()
    result = validate(file, "--fix")
    assert result.status == 2
    assert "No space left" in result.err
    assert "quoted-value" in result.out
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])
