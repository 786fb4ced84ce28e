"""The runtime takes over only the engines that it knows, and leaves the others working."""

import deepspeed
import pytest
from deepspeed.runtime.zero import stage3
from harness import (
    assert_same,
    ds_config,
    needs,
    partitioned,
    seeded,
    start_engine,
    text_batches,
    tiny_lm,
    train_engine,
)
from torch import nn

import zero3_shim
from zero3_shim.rehearse.parity import train_plain
from zero3_shim.rehearse.ranks import run_alone, run_ranks

pytestmark = needs(deepspeed=">=0.20")
Optimizer = stage3.DeepSpeedZeroOptimizer_Stage3


def trained_after(change, caplog):
    """Rank 0's verdict on `gathering`, and its log. The run must match the plain one either way."""

    def job():
        change()
        model = zero3_shim.patch(partitioned(tiny_lm, ds_config()))
        outcome = train_engine(start_engine(model, ds_config()), text_batches())
        entry = [entry for entry in zero3_shim.report(model) if entry.fix == "gathering"][-1]
        assert (type(model.lm_head.weight) is nn.Parameter) == entry.skipped
        return outcome, entry, caplog.text

    outcome, entry, log = run_ranks(job)[0]
    assert_same(run_alone(lambda: train_plain(seeded(tiny_lm), text_batches())), outcome)
    return entry, log


def test_an_optimizer_of_another_class_is_left_to_deepspeed(caplog):
    """As Reflow's and SuperOffload's are, which need CUDA."""

    def derive():
        stage3.DeepSpeedZeroOptimizer_Stage3 = type("EagerOptimizer", (Optimizer,), {})

    entry, log = trained_after(derive, caplog)
    assert entry.skipped and "EagerOptimizer is in use" in entry.action
    assert "zero3_shim: gathering is left to DeepSpeed" in log


def newer_release():
    deepspeed.__version__ = "0.21.0+abc"


def test_a_newer_release_that_keeps_the_conventions_is_taken_over(caplog):
    entry, log = trained_after(newer_release, caplog)
    assert not entry.skipped and "left to DeepSpeed" not in log


def new_argument():
    update = Optimizer.set_local_hp_param
    Optimizer.set_local_hp_param = lambda self, value, param, key: update(self, value, param, key)


def renamed_method():
    offload = deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload
    offload.destroy = offload._remove_module_hooks
    del offload._remove_module_hooks


@pytest.mark.parametrize(
    ("change", "named"),
    [(new_argument, "set_local_hp_param takes other arguments"), (renamed_method, "_remove_module_hooks is missing")],
)
def test_a_newer_release_that_differs_keeps_its_own_hooks(change, named, caplog):
    entry, log = trained_after(lambda: (newer_release(), change()), caplog)
    assert entry.skipped and named in entry.action
    assert "DeepSpeed 0.21.0+abc differs from the tested releases" in log
