"""The runtime's state has an owner: it can be looked at, and it ends with the engine, the model or `close()`."""

import gc
import inspect
import logging
import sys
import weakref

import pytest
import torch
from harness import (
    SIZES,
    assert_same,
    device,
    ds_config,
    needs,
    partitioned,
    rank,
    seeded,
    start_engine,
    text_batches,
    tiny_lm,
    train_engine,
)

import zero3_shim
from zero3_shim.rehearse.parity import Outcome, model_loss, to_device, train_plain
from zero3_shim.rehearse.ranks import run_alone, run_ranks
from zero3_shim.runtime.context import context

pytestmark = pytest.mark.stacks
STREAMED = ds_config(**SIZES["streamed"])


@needs(deepspeed=">=0.20")  # older releases keep a destroyed engine alive themselves
def test_a_destroyed_engine_and_a_freed_model_leave_nothing():
    def job():
        model = zero3_shim.patch(partitioned(tiny_lm, STREAMED))
        engine = start_engine(model, STREAMED)
        weights = train_engine(engine, text_batches(4)).weights
        assert context.coordinator.schedules
        engine_parts = [weakref.ref(each) for each in (engine, engine.optimizer)]
        engine.destroy()
        del engine
        gc.collect()
        assert [part() for part in engine_parts] == [None, None]
        assert not context.coordinator.schedules
        assert "optimizer.step" not in str(zero3_shim.report(model))
        assert torch.equal(model.lm_head.weight.detach().cpu(), weights["lm_head.weight"])
        model(torch.ones(1, 2, dtype=torch.long, device=device()))

        model_parts = [weakref.ref(each) for each in (model, model.lm_head.weight, model.lm_head.weight.ds_tensor)]
        del model
        gc.collect()
        assert [part() for part in model_parts] == [None] * 3
        return len(context.models), len(context.params)

    assert run_ranks(job) == [(0, 0)] * 2


@pytest.mark.parametrize("destroy", [True, False])
def test_a_second_engine_with_frozen_layers(destroy):
    def freeze(model):
        model.model.layers[0].requires_grad_(False)
        return model

    def plain():
        model = seeded(tiny_lm)
        train_plain(model, text_batches(4))
        return train_plain(freeze(model), text_batches(4))

    def job():
        model = zero3_shim.patch(partitioned(tiny_lm, STREAMED))
        engine = start_engine(model, STREAMED)
        train_engine(engine, text_batches(4))
        if destroy:
            engine.destroy()
        return train_engine(start_engine(freeze(model), STREAMED), text_batches(4))

    assert_same(run_alone(plain), run_ranks(job)[0])


def test_a_teacher_that_one_rank_frees_first_is_not_replayed():
    def job():
        teachers = [zero3_shim.patch(partitioned(tiny_lm, STREAMED, seed=1))]
        engine = start_engine(zero3_shim.patch(partitioned(tiny_lm, STREAMED)), STREAMED)
        teach = engine.module.model.norm.register_forward_hook(
            lambda *_: teachers[0](torch.ones(1, 2, dtype=torch.long, device=device())) and None
        )
        first = train_engine(engine, text_batches(4))
        teach.remove()
        teachers.clear()
        gc.collect() if rank() else gc.disable()
        return Outcome(first.losses, train_engine(engine, text_batches(4)).weights)

    assert_same(run_alone(lambda: train_plain(seeded(tiny_lm), text_batches(4) * 2)), run_ranks(job)[0])


def functions_of_other_libraries():
    """By the name of the module or class that holds them."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("torch", "deepspeed", "transformers", "accelerate") and inspect.ismodule(module):
            classes = [each for each in vars(module).values() if type(each) is type and each.__module__ == name]
            for owner in (module, *classes):
                functions = {key: each for key, each in vars(owner).items() if type(each) is type(start_engine)}
                found |= {(name, owner.__name__, key): function for key, function in functions.items()}
    return found


@needs(deepspeed=">=0.14")  # 0.9 cannot run this model unpatched
def test_close_undoes_what_the_report_lists_and_gives_the_engine_back():
    def job():
        context.close()
        model = partitioned(tiny_lm, STREAMED)
        start_engine(partitioned(tiny_lm, STREAMED), STREAMED)  # DeepSpeed makes changes of its own
        before = functions_of_other_libraries()

        def changed():
            return {key[2] for key, now in functions_of_other_libraries().items() if before.get(key, now) is not now}

        engine = start_engine(zero3_shim.patch(model), STREAMED)
        first = train_engine(engine, text_batches(3))
        listed = {site.attribute for site in zero3_shim.report(model).wrapped}
        assert {"__init__", "__setattr__", "linear"} <= changed() <= listed
        assert {"step", "backward"} <= listed
        context.close()
        assert changed() == set()
        assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}
        assert "step" not in vars(engine.optimizer)
        return Outcome(first.losses, train_engine(engine, text_batches(2)).weights)

    expected = run_alone(lambda: train_plain(seeded(tiny_lm), text_batches(3) + text_batches(2)))
    assert_same(expected, run_ranks(job)[0])


def test_wrapped_methods_of_the_model_and_the_engine_are_methods():
    def job():
        model = partitioned(tiny_lm, STREAMED)
        signature = inspect.signature(model.generate)
        engine = start_engine(zero3_shim.patch(model), STREAMED)
        assert "GenerationMixin" in str(model.generate.__func__)  # as LLaMA-Factory asks
        assert inspect.signature(model.generate) == signature
        return [
            inspect.ismethod(method) and method.__self__ is owner and method.__name__ in vars(owner)
            for owner, method in [(model, model.save_pretrained), (engine, engine.module_state_dict)]
        ]

    assert run_ranks(job) == [[True, True]] * 2


@needs(deepspeed=">=0.20")
def test_profiler_ranges_and_the_debug_log(caplog):
    def job():
        engine = start_engine(zero3_shim.patch(partitioned(tiny_lm, STREAMED)), STREAMED)
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with profile, caplog.at_level(logging.DEBUG, "zero3_shim"):
            engine.backward(model_loss(engine, to_device(text_batches()[0][rank()], device(), torch.float)))
        return {event.name for event in profile.events() if "zero3_shim" in event.name}, caplog.text

    ranges, log = run_ranks(job)[0]
    names = ("unshard", "all_gather", "wait_for_all_gather", "reduce", "wait_for_ranks")
    assert ranges == {f"zero3_shim::{name}" for name in names}
    assert all(words in log for words in ("this rank asked for", "unshard (forward)", "reduce-scatter of"))
