"""The command line: formats, exit codes, options and launchers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from checking import BAD, ROOT, findings, saved, validate

WARNS = {"gradient_cliping": 1}
FAILS = {"zero_optimization.overlap_com": True}


@pytest.mark.parametrize(
    ("settings", "options", "status"),
    [
        ({}, ["--strict"], 0),
        ({"gradient_clipping": 0.5}, ["--strict"], 0),
        (WARNS, [], 0),
        (WARNS, ["--strict"], 1),
        (FAILS, [], 1),
        (FAILS, ["--ignore", "stage-unset,unknown-key"], 0),
    ],
)
def test_exit_status(settings, options, status, tmp_path):
    assert validate(saved(tmp_path, settings), *options).status == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ignore", "unknown-keys"], "did you mean unknown-key?"),
        (["--explain", "nothing"], "no rule called"),
        (["--deepspeed-version", "latest"], "not a version"),
        (["--world-size", "0"], "not a number of GPUs"),
        (["--arg", "bf16"], "not name=value"),
        (["--arg", "learning_rate=fast"], "takes a number"),
        (["--arg", "gradient_accumulation_steps=0"], "above 0"),
        (["--frontend", "lightning"], "invalid choice"),
    ],
)
def test_bad_options(options, cause, tmp_path):
    result = validate(saved(tmp_path), *options)
    assert result.status == 2
    assert cause in result.err


def test_an_argument_that_no_rule_reads_is_named(tmp_path):
    result = validate(saved(tmp_path), "--arg", "learning_rte=1", "--arg", "per-device-train-batch-size=2")
    assert (result.status, result.err) == (
        0,
        "zero3-shim: no rule reads --arg learning_rte; did you mean learning_rate?\n",
    )


def test_text_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert validate(saved(tmp_path, FAILS).name).out == (
        "ds.json:5:5: error[unknown-key] zero_optimization.overlap_com is not a DeepSpeed key, so DeepSpeed refuses the"
        " config\n"
        "  |\n"
        '5 |     "overlap_com": true\n'
        "  |     ^^^^^^^^^^^^^^^^^^^\n"
        '  = fix: Did you mean "overlap_comm"?\n'
        "\n"
        "Found 1 error.\n"
    )


def test_json_report(tmp_path):
    file = saved(tmp_path, FAILS)
    [finding] = findings(file)
    assert list(finding) == ["file", "line", "column", "code", "severity", "path", "message", "fix"]
    assert list(finding.values())[:6] == [str(file), 5, 5, "unknown-key", "error", "zero_optimization.overlap_com"]


def test_github_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = saved(tmp_path, {"100%\n::error::": 1}, "a,b:c.json")
    [line] = validate(file.name, "--format", "github").out.splitlines()
    assert line.startswith("::warning file=a%2Cb%3Ac.json,line=9,col=3,title=unknown-key::100%25\\n::error:: is not")


def test_a_file_cannot_drive_the_terminal(tmp_path):
    out = validate(saved(tmp_path, '{"\\u001b[2J\\ud800": 1, "\x1b]0;x\x07\u202e": 2}', "\x1b[1m.json")).out
    assert all(char.isprintable() or char == "\n" for char in out)
    assert "\\x1b[2J" in out


def test_one_unreadable_file_does_not_hide_the_others(tmp_path):
    result = validate(tmp_path / "absent.json", saved(tmp_path, FAILS), "--format", "json")
    assert result.status == 2
    assert "absent.json: No such file" in result.err
    assert [finding["code"] for finding in json.loads(result.out)["findings"]] == ["unknown-key"]


def test_explain():
    result = validate("--explain", "offload-clipping-crash")
    assert result.status == 0
    assert "DeepSpeed 0.14.1 to 0.14.2" in result.out


@pytest.mark.parametrize(("local_rank", "rank", "speaks"), [(0, 0, True), (1, 1, False), (0, 8, False)])
def test_only_the_first_rank_prints_fixes_or_fails(local_rank, rank, speaks, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "16")
    file = saved(tmp_path, {**FAILS, "zero_optimization.stage": "3", "train_batch_size": 4})
    before = file.read_text()
    result = validate(f"--local_rank={local_rank}", file, "--fix")
    assert (result.status, bool(result.out), file.read_text() != before) == (int(speaks), speaks, speaks)
    assert "batch-size-product" not in result.out


def test_a_rank_set_by_a_job_script_does_not_silence_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    assert validate(saved(tmp_path, FAILS)).status == 1


@pytest.mark.stacks
def test_it_imports_no_heavy_library():
    script = "import sys, zero3_shim.cli as cli; cli.main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    arguments = ["validate", *map(str, sorted(BAD.glob("*.*")))]
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "Found" in run.stdout
    assert not {"torch", "deepspeed", "transformers", "accelerate", "pydantic", "rich"} & set(run.stderr.split())


def test_through_the_deepspeed_launcher(tmp_path):
    launcher = [
        str(Path(sys.executable).with_name("deepspeed")),
        "--hostfile",
        str(tmp_path / "none"),
        "--num_gpus",
        "2",
    ]
    arguments = ["--module", "zero3_shim.validate", str(BAD / "offload-clip-device.json"), "--deepspeed-version=0.14.2"]
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    run = subprocess.run([*launcher, *arguments], capture_output=True, text=True, env=environment, timeout=200)
    assert run.returncode == 1, run.stderr
    assert "--local_rank=1" in run.stdout
    assert run.stdout.count("error[offload-clipping-crash]") == 1


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        ("ds_config.json", True),
        ("configs/zero3_offload.json", True),
        ("examples/deepspeed/stage2.json", True),
        ("accelerate.yaml", True),
        ("package.json", False),
        ("data/words.json", False),
        (".github/workflows/deepspeed.yml", False),
    ],
)
def test_pre_commit_hook_picks_configs(name, matches):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert bool(re.search(hook["files"], name) and not re.search(hook["exclude"], name)) == matches
