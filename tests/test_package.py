"""The package works from a wheel, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **options).stdout


def test_a_wheel_holds_everything(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("zero3_shim", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    expected = {path.relative_to(source) for path in (source / "zero3_shim").rglob("*") if path.is_file()}
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source)
    assert [path for path in expected if not (site / path).exists()] == []

    outside = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import zero3_shim.configs as c; print(c.__file__)", **outside).startswith(str(site))
    config = python(site / "bin" / "zero3-shim", "config", "zero3_offload", **outside)
    assert json.loads(config) == json.loads((ROOT / "configs" / "zero3_offload.json").read_text())


def test_patch_never_loads_the_simulator():
    script = "import sys, torch, zero3_shim; zero3_shim.patch(torch.nn.ReLU()); print(*sys.modules)"
    assert "zero3_shim.simulator" not in python("-c", script).split()


def test_device_map_never_loads_deepspeed():
    assert "deepspeed" not in python("-c", "import sys, zero3_shim.device_map; print(*sys.modules)").split()


def test_the_version():
    assert python(Path(sys.executable).with_name("zero3-shim"), "--version") == f"zero3-shim {version('zero3-shim')}\n"
