"""What the device_map fix must not do: copy more, change a model's interface, or touch what others place."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from accelerate import cpu_offload, cpu_offload_with_hook
from accelerate.hooks import remove_hook_from_module
from device_maps import CPU, IDS, A, B, Copies, check, cut, dispatch, forward, generate, layer_map, lm, run
from harness import ds_config, partitioned

import zero3_shim
from zero3_shim import device_map
from zero3_shim.plans import Moment, Target
from zero3_shim.rehearse.ranks import run_alone, run_ranks


def planned(model):
    return list(device_map.plan(Target(model, Moment.PATCH, frozenset())))


stacks = pytest.mark.stacks


def t5():
    sizes = {"vocab_size": 67, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))


def t5_map(model):
    places = dict.fromkeys(["shared", "lm_head", "encoder.embed_tokens", "decoder.embed_tokens", "encoder.block.0"], 0)
    rest = ["encoder.block.1", "encoder.final_layer_norm", "decoder.block", "decoder.final_layer_norm"]
    return places | dict.fromkeys(rest, 1)


HEALTHY = {
    "two devices": (lm(), lambda model: dispatch(model, layer_map(model))),
    "offload": (lm(), lambda model: dispatch(model, layer_map(model, layers=(0, CPU, "disk"), head=0))),
    "encoder-decoder": (t5, lambda model: dispatch(model, t5_map(model))),
    "one device": (lm(), lambda model: model.to(A)),
    "cpu_offload": (lm(), lambda model: cpu_offload(model, A)),
}


@stacks
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_map_gains_no_copies(name):
    def count(model, device):
        with Copies() as copies:
            results = {"forward": forward(model, device), "generate": generate(model, device)}
        return results | {"copies": torch.tensor(len(copies.made))}

    stock, patched = (run(*HEALTHY[name], count, skip=skip) for skip in (["device_map"], []))
    assert 0 < patched.pop("copies") <= stock.pop("copies")
    torch.testing.assert_close(patched, stock)


def state(model):
    return [
        (name, {key: id(value) for key, value in vars(part).items()}, len(part._forward_pre_hooks))
        for name, part in model.named_modules()
    ]


@pytest.mark.parametrize("place", [lambda model: model, lambda model: cpu_offload_with_hook(model, A)[0]])
def test_a_model_on_the_cpu_is_left_alone(place):
    assert run_alone(lambda: planned(place(lm()()))) == []


def test_a_partitioned_model_is_left_alone():
    assert run_ranks(lambda: planned(partitioned(lm(), ds_config())), 1) == [[]]


def test_planning_changes_nothing_and_a_second_plan_is_empty():
    def job():
        model = lm(tie_word_embeddings=True)()
        dispatch(model, cut(model, layer_map(model, embed=CPU, layers=(0, 0, 1), head=CPU)))
        model.model.layers[0].to(B)
        model.model.layers[2].mlp = lm()().model.layers[2].mlp
        before = state(model), [weight.device for weight in model.parameters()]
        assert len(planned(model)) > 5
        assert (state(model), [weight.device for weight in model.parameters()]) == before
        assert planned(zero3_shim.patch(model)) == []

    run_alone(job)


@pytest.mark.parametrize("moved", ["", "model.layers.1"])
def test_the_interface_is_kept_and_copies_work(moved):
    def job():
        model = lm()().to(A)
        model.get_submodule(moved).to(B)
        before = type(model), inspect.signature(model.forward), list(model.state_dict())
        zero3_shim.patch(model)
        assert (type(model), inspect.signature(model.forward), list(model.state_dict())) == before
        expected = forward(model, CPU)
        clones = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        model.lm_head.weight.data.zero_()
        for clone in clones:
            torch.testing.assert_close(forward(clone, CPU), expected)

    run_alone(job)


def test_accelerate_removes_the_hooks_and_a_second_dispatch_is_mended():
    def dispatch_again(model):
        remove_hook_from_module(model, recurse=True)
        assert not any(hasattr(part, "_hf_hook") for part in model.modules())
        dispatch(model, cut(model, layer_map(model)))

    check(lm(), lambda model: dispatch(model, layer_map(model)), generate, after_patch=dispatch_again)


def test_arguments_meant_for_the_cpu_stay_there():
    def job():
        model, seen = zero3_shim.patch(lm()().to(A)), []
        model.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["sizes"]), with_kwargs=True)
        model(sizes=torch.ones(2), input_ids=IDS.to(A))
        assert seen[0].is_cpu

    run_alone(job)


@pytest.mark.slow
def test_a_model_on_one_device_compiles_to_one_graph():
    def job():
        model = zero3_shim.patch(lm(use_cache=False)().to(A).eval())
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(IDS.to(A)).logits.cpu(), model(IDS.to(A)).logits.cpu())

    run_alone(job)
