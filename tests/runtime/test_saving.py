"""Saves that are made on one rank, on several nodes, late, or after one that failed."""

import os
import time

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.zero import GatheredParameters
from harness import (
    SIZES,
    device,
    ds_config,
    lora,
    needs,
    partitioned,
    rank,
    seeded,
    slow_on_older_stacks,
    start_engine,
    text_batches,
    tiny_lm,
    train_engine,
)
from programs import all_reduce
from torch import nn

import zero3_shim
from zero3_shim.rehearse.parity import whole_weights
from zero3_shim.rehearse.ranks import RanksFailed, run_ranks
from zero3_shim.runtime.sync import stand_in

pytestmark = pytest.mark.stacks
both_sizes = pytest.mark.parametrize("sizes", ["kept", "streamed"])


def trained(sizes="kept", wrap=lambda model: model, skip=(), **zero):
    config = ds_config(**SIZES[sizes], **zero)
    engine = start_engine(zero3_shim.patch(wrap(partitioned(tiny_lm, config)), skip), config)
    return engine, train_engine(engine, text_batches(1)).weights


def assert_saved(weights, folder):
    saved = {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.torch.load_file(file).items()}
    expected = {name.replace(".default", ""): weight for name, weight in weights.items()}
    assert saved.keys() == {name for name in expected if "lora" in name or "lora" not in next(iter(saved))}
    torch.testing.assert_close(saved, {name: expected[name] for name in saved}, rtol=0, atol=0)


def inside_gathered_parameters(engine, folder, modifier_rank=0):
    with GatheredParameters(list(engine.module.parameters()), modifier_rank=modifier_rank):
        if rank() == 0:
            engine.module.save_pretrained(folder)


RECIPES = {
    "GatheredParameters": inside_gathered_parameters,
    "no modifier_rank": lambda engine, folder: inside_gathered_parameters(engine, folder, None),
    "consolidated": lambda engine, folder: engine.module.save_pretrained(
        folder, state_dict=engine._zero3_consolidated_16bit_state_dict()
    ),
    "rank 0 alone": lambda engine, folder: rank() or engine.module.save_pretrained(folder),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("wrap", [lambda model: model, lora], ids=["full", "lora"])
@both_sizes
@slow_on_older_stacks
def test_the_usual_recipes_followed_by_a_collective(recipe, wrap, sizes, tmp_path):
    def job():
        engine, weights = trained(sizes, wrap, stage3_param_persistence_threshold=200)
        RECIPES[recipe](engine, tmp_path)
        all_reduce()
        return weights

    assert_saved(run_ranks(job)[0], tmp_path)


@needs(deepspeed=">=0.20")
def test_without_the_fix_every_rank_writes_and_a_failed_save_destroys_the_earlier_one(tmp_path):
    def job(skip):
        engine, weights = trained(skip=skip)
        engine.module.save_pretrained(tmp_path, max_shard_size="9KB")
        dist.barrier()
        transformers.modeling_utils.safe_save_file = lambda *args, **kwargs: 1 / 0
        with pytest.raises((ZeroDivisionError, RuntimeError)) if rank() == 0 or not skip else torch.no_grad():
            engine.module.save_pretrained(tmp_path)
        return weights

    assert_saved(run_ranks(lambda: job([]))[0], tmp_path)
    run_ranks(lambda: job(["saving"]))
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_failed_save_is_told_to_every_rank_and_the_next_is_fresh(tmp_path):
    def job():
        engine, _ = trained()
        replace = os.replace
        os.replace = lambda *args: 1 / 0
        with pytest.raises((ZeroDivisionError, RuntimeError)) as kept:
            engine.module.save_pretrained(tmp_path)
        os.replace = replace
        weights = train_engine(engine, text_batches(1)).weights
        engine.module.save_pretrained(tmp_path)
        return weights, str(kept.value)

    (weights, _), (_, told) = run_ranks(job)
    assert "the save failed on rank 0: ZeroDivisionError" in told
    assert_saved(weights, tmp_path)
    assert not list(tmp_path.glob(".*"))


@slow_on_older_stacks
def test_a_stop_between_the_moves_leaves_no_mixture_that_loads(tmp_path):
    def job():
        engine, _ = trained()
        engine.module.save_pretrained(tmp_path, max_shard_size="9KB")
        train_engine(engine, text_batches(1))
        replace = os.replace
        os.replace = lambda old, new: (replace(old, new), "-of-" in str(new) and os._exit(9))
        engine.module.save_pretrained(tmp_path, max_shard_size="9KB")

    with pytest.raises(RanksFailed, match="exit code 9"):
        run_ranks(job, grace=0.5)
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
def test_one_path_that_is_another_folder_on_each_node(tmp_path):
    def job():
        engine, weights = trained(wrap=lora)
        (tmp_path / str(rank())).mkdir()
        os.chdir(tmp_path / str(rank()))
        engine.module.save_pretrained("/proc/self/cwd/out")
        return weights

    weights = run_ranks(job)[0]
    for node in "01":
        assert_saved(weights, tmp_path / node / "out")


@pytest.mark.parametrize("late", [0, 1])
@slow_on_older_stacks
def test_a_late_rank(late, tmp_path):
    def job():
        stand_in.IDLE_SECONDS = 0.1
        engine, weights = trained()
        time.sleep(3 * (rank() == late))
        engine.module.save_pretrained(tmp_path)
        assert_saved(weights, tmp_path)

    run_ranks(job)


@needs(peft=">=0.12")
@slow_on_older_stacks
def test_pissa_saved_as_plain_lora(tmp_path):
    ids = text_batches(1)[0][0]["input_ids"]

    def job():
        peft.peft_model.infer_device = lambda: "cpu"  # safetensors does not know the simulated device
        model = lora(zero3_shim.patch(partitioned(tiny_lm, ds_config())), init_lora_weights="pissa")
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(tmp_path / "first")
        engine = start_engine(model, ds_config())
        train_engine(engine, text_batches(2))
        model.save_pretrained(tmp_path / "lora", path_initial_model_for_weight_conversion=str(tmp_path / "first"))
        return engine(ids.to(device())).logits.detach().cpu()

    logits = run_ranks(job)[0]
    loaded = peft.PeftModel.from_pretrained(seeded(tiny_lm), tmp_path / "lora", torch_device="cpu")
    torch.testing.assert_close(loaded(ids).logits, logits, atol=1e-4, rtol=1e-4)


@slow_on_older_stacks
def test_a_weight_that_was_replaced_after_the_engine_started(tmp_path):
    def job():
        engine, weights = trained()
        engine.module.model.norm.weight = nn.Parameter(torch.full((32,), 3.0, device=device()))
        engine.save_16bit_model(str(tmp_path))
        return weights | {"model.norm.weight": torch.full((32,), 3.0)}

    weights = run_ranks(job)[0]
    saved = torch.load(tmp_path / "pytorch_model.bin")
    torch.testing.assert_close({name: saved[name] for name in weights}, weights)


@needs(deepspeed=">=0.20")
def test_a_save_is_exact_when_passes_use_rounded_weights(tmp_path):
    def job():
        model = zero3_shim.patch(seeded(tiny_lm))
        engine = start_engine(model, ds_config() | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
        engine(torch.ones(1, 2, dtype=torch.long, device=device()))
        model.save_pretrained(tmp_path)

    run_ranks(job)
    assert_saved(whole_weights(seeded(tiny_lm)), tmp_path)
