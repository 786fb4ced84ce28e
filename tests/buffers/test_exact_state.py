"""fp32 state stays exact in a half-precision run."""

import pytest
import torch
from harness import check_training, device, ds_config, has, partitioned, seeded, start_engine, tiny_lm
from test_placement import WIDTH, Net
from torch import nn

import zero3_shim
from zero3_shim.rehearse.ranks import run_ranks

pytestmark = pytest.mark.stacks


class Rotary(nn.Module):
    def __init__(self, dim=24, base=50000, length=600):
        super().__init__()
        self.dim, self.base, self.length = dim, base, length
        self.register_buffer("inv_freq", 1 / base ** (torch.arange(0, dim, 2, dtype=torch.float) / dim))
        angles = torch.outer(torch.arange(length, dtype=torch.float), self.inv_freq)
        self.register_buffer("cos", angles.cos(), persistent=False)


class Forgetful(nn.Linear):
    """It keeps neither its size nor its base."""

    def __init__(self, size, base):
        super().__init__(size, size)
        self.inv_freq = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float) / size)


def build():
    return nn.ModuleList([tiny_lm(rope_theta=12345.0), Rotary(base=777777), Forgetful(16, 20000)])


def state_of(model):
    found = {name: t for name, t in model.named_buffers() if name.endswith(".inv_freq") or name == "1.cos"}
    return {name: t.cpu().float() for name, t in (found | {"2.inv_freq": model[2].inv_freq}).items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@pytest.mark.parametrize("how", ["zero.Init", "engine", "model.to"])
def test_frequencies_are_exact(how, dtype):
    def inexact(skip):
        config, exact = ds_config(dtype=dtype), state_of(seeded(build))
        model = partitioned(build, config) if how == "zero.Init" else build()
        zero3_shim.patch(model.to(dtype) if how == "model.to" else model, skip)
        start_engine(model, config)
        return [name for name, t in state_of(model).items() if not torch.allclose(t, exact[name], 1e-6, 0)]

    assert run_ranks(lambda: inexact([])) == [[], []]
    assert bool(run_ranks(lambda: inexact(["exact_state"]))[0]) == (how == "model.to" or has(deepspeed="<0.19.2"))


def test_state_that_the_user_changed_is_left_alone():
    rotary = Rotary()
    rotary.inv_freq /= 4
    before = rotary.bfloat16().inv_freq.clone()
    assert torch.equal(zero3_shim.patch(rotary).inv_freq, before)


def test_exact_tables_do_not_promote_the_activations():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.arange(8.0 * WIDTH).sin().view(8, WIDTH), persistent=False)

        def forward(self, x):
            return (x + self.table[: x.shape[1]]) @ self.table.T

    check_training(lambda: Net(Positions), ds_config(dtype=torch.bfloat16))
    model = zero3_shim.patch(Positions().to(device(), torch.bfloat16))
    assert model.table.dtype == torch.float
    assert model(torch.ones(1, 8, WIDTH, dtype=torch.bfloat16, device=device())).dtype == torch.bfloat16
