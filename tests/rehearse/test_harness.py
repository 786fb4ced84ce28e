"""The rank launcher and the comparison must be able to fail, or no other test means anything."""

import os
import time

import pytest
import torch
from harness import FRONT_ENDS, check_training, ds_config, rank, text_batches, tiny_lm

from zero3_shim.rehearse.parity import Outcome, differences
from zero3_shim.rehearse.ranks import RanksFailed, run_ranks


@pytest.mark.stacks
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_stock_zero3_matches_the_plain_run(front_end):
    config = ds_config(accumulation=2, clipping=1.0)
    check_training(
        lambda: tiny_lm("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        config,
        text_batches(4),
        patch=False,
        front_end=front_end,
    )


def test_results_come_back_in_rank_order():
    assert run_ranks(rank, 3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("ending", "kind"), [(lambda: 1 / 0, "ZeroDivisionError"), (os.abort, "crash"), (lambda: time.sleep(60), "hang")]
)
def test_a_rank_that_does_not_return_is_named(ending, kind):
    with pytest.raises(RanksFailed) as failed:
        run_ranks(lambda: ending() if rank() else None, timeout=4, grace=0.2)
    assert [(failure.rank, failure.kind) for failure in failed.value.failures] == [(1, kind)]
    assert "in <lambda>" in failed.value.failures[0].trace


@pytest.mark.parametrize("wrong", [torch.ones(3), torch.full((3,), 1.002), torch.full((3,), torch.nan), torch.ones(0)])
def test_an_untrained_or_wrong_weight_is_a_difference(wrong):
    expected = Outcome([1.0], {"w": torch.full((3,), 1.001)}, {"w": torch.ones(3)})
    assert differences(expected, expected) == []
    assert len(differences(expected, Outcome([1.0], {"w": wrong}))) == 1
