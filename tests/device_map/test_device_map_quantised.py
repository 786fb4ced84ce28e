"""bitsandbytes layers that move after loading, on that library's portable kernels."""

import tempfile

import pytest
import torch
import transformers
from device_maps import CPU, A, B, cut, dispatch, forward, layer_map, lm
from harness import seeded
from torch import nn

import zero3_shim
from zero3_shim.rehearse.ranks import run_alone

pytest.importorskip("bitsandbytes")
BUILD = lm(hidden_size=64, intermediate_size=128)
FORMATS = {
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4-bit, nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}


def quantised_on_the_cpu(name):
    torch.compiler.set_stance("force_eager")  # the portable kernels take seconds to compile
    with tempfile.TemporaryDirectory() as folder:
        seeded(BUILD).save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**FORMATS[name])
        return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=CPU, quantization_config=config)


def logits(model):
    """In the mode in which bitsandbytes does the same arithmetic on the CPU as elsewhere."""
    with torch.no_grad():
        return model.train(model.config.quantization_config.load_in_4bit)(torch.arange(3, 11).view(2, 4)).logits


@pytest.mark.parametrize("hooks", [False, True], ids=["no hooks", "hooks"])
@pytest.mark.parametrize("name", FORMATS)
def test_layers_of_a_model_loaded_on_the_cpu_are_moved_in_turn(name, hooks):
    def job():
        expected = logits(quantised_on_the_cpu(name))
        stock, model = quantised_on_the_cpu(name), quantised_on_the_cpu(name)
        for each in (stock, model) * hooks:
            dispatch(each, {"": CPU}, force_hooks=True)
        stock.model.layers[0].to(A)
        with pytest.raises(RuntimeError, match="same device"):
            logits(stock)
        zero3_shim.patch(model)
        for layer in model.model.layers:
            for device in (A, CPU):
                layer.to(device)
                torch.testing.assert_close(logits(model), expected, rtol=0.01, atol=0.01)

    run_alone(job)


def test_a_layer_that_inference_repacked_for_the_cpu():
    def job():
        expected = logits(quantised_on_the_cpu("4-bit"))
        model = zero3_shim.patch(quantised_on_the_cpu("4-bit"))
        forward(model, CPU)
        model.model.layers.to(A)
        torch.testing.assert_close(logits(model), expected, rtol=0.05, atol=0.05)  # the scales were rounded to bf16

    run_alone(job)


def test_a_cut_block_of_quantised_layers_is_joined():
    def job():
        expected = logits(quantised_on_the_cpu("4-bit"))
        model = quantised_on_the_cpu("4-bit")
        zero3_shim.patch(dispatch(model, cut(model, layer_map(model))))
        assert {weight.device for weight in model.model.layers[1].parameters()} == {B}
        torch.testing.assert_close(logits(model), expected, rtol=0.01, atol=0.01)

    run_alone(job)


class Immovable(nn.Parameter):
    """A packed weight that is tied to its device."""

    def to(self, *args, **kwargs):
        raise ValueError("`.to` is not supported")


def test_a_quantised_layer_that_cannot_move_is_named():
    def job():
        model = BUILD()
        dispatch(model, cut(model, layer_map(model)))
        model.model.layers[1].self_attn.k_proj.weight = Immovable(torch.ones(4, dtype=torch.int8, device=A), False)
        with pytest.raises(RuntimeError, match=rf"layers.1.self_attn.k_proj is a quantised Linear.*cannot move to {B}"):
            zero3_shim.patch(model)

    run_alone(job)
