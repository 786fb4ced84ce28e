"""Plans, `skip=`, and what `patch` says."""

import re
from pathlib import Path

import pytest
import torch
from harness import ds_config, partitioned, tiny_lm
from torch import nn

import zero3_shim
from zero3_shim.patching import FIXES, SKIPPABLE
from zero3_shim.plans import Moment, Target
from zero3_shim.rehearse.ranks import run_ranks
from zero3_shim.runtime.context import context


class Rotary(nn.Module):
    built = 0

    def __init__(self):
        super().__init__()
        Rotary.built += 1
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, 16, 2) / 16))


@pytest.mark.parametrize("skip", [[], ["exact_state"]])
def test_a_skipped_fix_is_not_planned(skip):
    """This plan runs the module's constructor."""
    model, before = Rotary().bfloat16(), Rotary.built
    zero3_shim.patch(model, skip)
    assert (Rotary.built == before) == bool(skip)


def test_a_plan_changes_nothing():
    def snapshot(model):
        modules = [{name: repr(value) for name, value in vars(module).items()} for module in model.modules()]
        held = {name: len(value) for name, value in vars(context).items() if hasattr(value, "__len__")}
        return modules, held, list(context.wraps.sites), torch.get_rng_state().tolist()

    def job():
        model = partitioned(lambda: nn.ModuleList([tiny_lm(), Rotary()]), ds_config()).bfloat16()
        target, before = Target(model, Moment.PATCH, frozenset()), snapshot(model)
        planned = {name for name, fix in FIXES.items() if Moment.PATCH in fix.moments and list(fix.plan(target))}
        assert snapshot(model) == before
        return planned

    assert run_ranks(job)[0] >= {"loading", "placement", "exact_state", "gathering"}


def test_the_log_says_what_happened(caplog):
    def job():
        zero3_shim.patch(partitioned(tiny_lm, ds_config()), skip="copying")
        return caplog.messages

    on_rank_0, on_rank_1 = run_ranks(job)
    assert on_rank_1 == [] and len(on_rank_0) == 1
    assert re.fullmatch(r"zero3_shim: patched LlamaForCausalLM: \D*took over DeepSpeed's scheduling\D*", on_rank_0[0])
    assert "copies" not in on_rank_0[0]


def test_the_docs_list_every_name_that_skip_takes():
    page = (Path(__file__).parents[1] / "docs/patch.md").read_text()
    assert sorted(re.findall(r"(?m)^\| `(\w+)` \|", page)) == sorted(SKIPPABLE)
    assert len(SKIPPABLE) == 13
