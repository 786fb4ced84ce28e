"""Plain `patch` on a model that the stock loader left wrong."""

import pytest
import torch
from harness import lora, needs, seeded, tiny_lm
from safetensors.torch import load_file
from test_loading import Table, TableConfig, load_both_ways, on_ranks, saved, state_of
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import zero3_shim
from zero3_shim.rehearse.ranks import run_alone


def repairs(model):
    return sorted(entry.target for entry in zero3_shim.report(model) if entry.fix == "loading")


@needs(transformers=">=5")
def test_a_custom_models_buffers_and_attributes_are_recomputed(tmp_path):
    def load():
        model = Table.from_pretrained(tmp_path)
        assert model.steps.is_meta
        model.ramp.data.fill_(float("nan"))  # uninitialised memory may hold anything, even the right values
        state = torch.get_rng_state()
        zero3_shim.patch(model)
        assert torch.equal(state, torch.get_rng_state())
        return model.ramp.tolist(), model.steps.tolist(), repairs(model)

    saved(lambda: Table(TableConfig()), tmp_path)
    assert run_alone(load) == (torch.linspace(1, 2, 7).tolist(), [0, 1, 2], ["ramp", "steps"])


def test_a_buffer_that_the_user_wrote_is_left_alone(tmp_path):
    def load():
        loaded, built = Table.from_pretrained(tmp_path), Table(TableConfig())
        loaded.ramp.fill_(5)
        replaced, through_data = Table.from_pretrained(tmp_path), Table.from_pretrained(tmp_path)
        built.ramp, replaced.ramp = torch.full((7,), 5.0), torch.full((7,), 5.0)
        through_data.ramp.data.fill_(5)
        return [zero3_shim.patch(model).ramp.tolist() for model in (loaded, built, replaced, through_data)]

    saved(lambda: Table(TableConfig()), tmp_path)
    assert run_alone(load) == [[5] * 7] * 4


@needs(transformers=">=5")
def test_from_pretrained_repairs_a_buffer_whatever_its_memory_held(tmp_path):
    def load():
        empty_like = torch.empty_like
        torch.empty_like = lambda *args, **kwargs: torch.ones_like(empty_like(*args, **kwargs))
        return zero3_shim.from_pretrained(Table, tmp_path).ramp.tolist()

    saved(lambda: Table(TableConfig()), tmp_path)
    assert run_alone(load) == torch.linspace(1, 2, 7).tolist()


def test_adapters_do_not_make_a_model_custom(tmp_path):
    def load():
        model = lora(AutoModelForCausalLM.from_pretrained(tmp_path))
        rotary = next(module for module in model.modules() if hasattr(module, "inv_freq"))
        rotary.inv_freq = torch.zeros_like(rotary.inv_freq)
        return repairs(zero3_shim.patch(model)), rotary.inv_freq.any().item()

    saved(tiny_lm, tmp_path)
    assert run_alone(load) == ([], False)


@pytest.mark.stacks
@needs(transformers="<5")
def test_buffers_that_only_rank_0_loaded_are_read_on_every_rank(tmp_path):
    saved(lambda: Table(TableConfig()), tmp_path)
    mean = load_file(tmp_path / "model.safetensors")["norm.running_mean"]

    def load():
        model = Table.from_pretrained(tmp_path)
        before = torch.equal(state_of(model)["norm.running_mean"], mean)
        return before, torch.equal(state_of(zero3_shim.patch(model))["norm.running_mean"], mean)

    assert on_ranks(load) == [(True, True), (False, True)]


@pytest.mark.stacks
def test_a_new_head_and_a_model_built_from_the_config_are_no_fault(tmp_path):
    def load():
        classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path)
        fresh = seeded(lambda: AutoModelForCausalLM.from_config(classifier.config))
        return [repairs(zero3_shim.patch(model)) for model in (classifier, fresh)]

    saved(tiny_lm, tmp_path)
    assert on_ranks(load) == [[[], []]] * 2


@needs(transformers=">=5")
def test_a_weight_that_the_zero3_loader_skipped_raises(tmp_path):
    # The ordinary loader falls back to a key's own name when a renaming leads nowhere; the ZeRO-3 one drops the key.
    options = {"key_mapping": {"^model.norm": "nowhere"}}

    def load():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        with pytest.raises(RuntimeError, match=r"skipped 1 of .* model\.norm\.weight.*zero3_shim\.from_pretrained"):
            zero3_shim.patch(model)
        return state_of(zero3_shim.patch(model, skip=["loading"]))["model.norm.weight"]

    saved(tiny_lm, tmp_path)
    assert not torch.equal(on_ranks(load)[0], load_file(tmp_path / "model.safetensors")["model.norm.weight"])
    load_both_ways(AutoModelForCausalLM, tmp_path, **options)
