"""Each file in configs/ is clean, is in the docs' table, and really runs on two ranks."""

import os

import deepspeed
import pytest
import torch
from checking import ROOT, validate
from harness import device, seeded, tiny_lm
from peft import LoraConfig, get_peft_model
from real_runs import train, write
from safetensors.torch import load_file

from zero3_shim import cli
from zero3_shim.rehearse.ranks import run_alone, run_ranks
from zero3_shim.validate.job import Job, has_libaio

FILES = sorted(path.name for path in (ROOT / "configs").iterdir() if path.suffix in (".json", ".yaml"))
INFERENCE = "zero3_inference.json"
# Whether each offloads the optimizer and the parameters.
TRAINING = {
    "accelerate.yaml": (False, False),
    "zero3.json": (False, False),
    "zero3_fp16.json": (False, False),
    "zero3_lora.json": (False, False),
    "zero3_multinode.json": (False, False),
    "zero3_nvme.json": (True, True),
    "zero3_offload.json": (True, True),
    "zero3_offload_optimizer.json": (True, False),
}
NVME = [pytest.mark.slow, pytest.mark.skipif(not has_libaio(), reason="needs libaio")]  # its kernel compiles slowly


def text_of(name):
    return (ROOT / "configs" / name).read_text()


def test_every_config_is_run_and_documented():
    assert sorted([*TRAINING, INFERENCE]) == FILES
    assert [name for name in FILES if f"`{name}`" not in (ROOT / "docs/configs.md").read_text()] == []


@pytest.mark.parametrize("name", FILES)
def test_clean_under_strict(name):
    for frontend in ["deepspeed"] if name == INFERENCE else ["trainer", "accelerate"]:
        result = validate(ROOT / "configs" / name, "--strict", "--frontend", frontend, "--world-size", 16)
        assert result.status == 0, result.out


@pytest.mark.parametrize("name", FILES)
def test_the_config_command_prints_it(name, capsys):
    assert cli.main(["config", name.rpartition(".")[0]]) == 0
    assert capsys.readouterr().out == text_of(name)


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("name", [pytest.param(name, marks=NVME * ("nvme" in name)) for name in TRAINING])
def test_it_trains_and_saves(name, tmp_path):
    # Only the NVMe folder has to be edited. Its buffers are cut down, and nothing stays in RAM, to suit a tiny model.
    text = (
        text_of(name)
        .replace("/local_nvme", "swap")
        .replace('"buffer_size": 3e8', '"buffer_size": 2e6, "max_in_cpu": 0')
    )
    args = {"fp16" if "fp16" in name else "bf16": True, "learning_rate": 1e-2, "gradient_accumulation_steps": 2}
    args |= {"max_steps": 6} if "fp16" in name else {}  # the first steps only find the loss scale
    wrap = with_lora if "lora" in name else lambda model: model
    run = train(tmp_path, write(tmp_path, {name: text}), Job(world_size=2, args=args), wrap)

    assert (run.stage, run.offloads_optimizer, run.offloads_parameters) == (3, *TRAINING[name])
    assert run.learned
    saved = load_file(next((tmp_path / "saved").glob("*model.safetensors")))
    trained = {key.replace(".default", ""): weight for key, weight in run.after.items()}
    assert saved
    assert all(torch.equal(weight.float(), trained[key]) for key, weight in saved.items())
    assert bool(run.swapped) == ("nvme" in name)


def test_inference(tmp_path):
    from transformers.integrations import HfDeepSpeedConfig

    ids = torch.arange(3, 11)[None]

    def plainly():
        model = seeded(lambda: tiny_lm(vocab_size=4000)).bfloat16().eval()
        model.save_pretrained(tmp_path)
        with torch.no_grad():
            return model(ids).logits

    def partitioned():
        from transformers import AutoModelForCausalLM

        config = HfDeepSpeedConfig(os.fspath(ROOT / "configs" / INFERENCE))
        engine, *_ = deepspeed.initialize(model=AutoModelForCausalLM.from_pretrained(tmp_path), config=config.config)
        assert engine.module.lm_head.weight.ds_tensor.device.type == "cpu"
        engine.eval()
        with torch.no_grad():
            return engine(ids.to(device())).logits.cpu()

    expected = run_alone(plainly)
    for logits in run_ranks(partitioned):
        torch.testing.assert_close(logits, expected, atol=0.01, rtol=0.02)
