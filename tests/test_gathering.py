"""Training under the runtime gives the plain result, whatever the config makes it fetch, keep and reduce."""

import pytest
import torch
from harness import FRONT_ENDS, check_training, ds_config, lora, needs, text_batches, tiny_lm

from zero3_shim.fixes import FIXES, START_FIXES
from zero3_shim.rehearsal.ranks import RanksFailed

pytestmark = pytest.mark.stacks

SIZES = {
    "kept": {"stage3_prefetch_bucket_size": 10**7, "reduce_bucket_size": 10**6},
    "kept in small groups": {},
    "streamed": {"stage3_max_reuse_distance": 0},
    "one module at a time": {
        "stage3_max_live_parameters": 0,
        "stage3_prefetch_bucket_size": 0,
        "reduce_bucket_size": 1,
    },
    "small weights persist": {"stage3_param_persistence_threshold": 300, "stage3_max_live_parameters": 6000},
}


def checkpointed(reentrant, wrap=lambda model: model):
    def enable(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return wrap(model)

    return enable


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("wrap", [None, lora], ids=["full", "lora"])
def test_sizes(sizes, wrap):
    config = ds_config(accumulation=2, clipping=1.0, **SIZES[sizes])
    check_training(lambda: tiny_lm(tie_word_embeddings=True), config, text_batches(8), wrap=wrap)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("zero_init", [True, False])
def test_front_ends(front_end, zero_init):
    check_training(tiny_lm, ds_config(accumulation=2), text_batches(4), front_end=front_end, zero_init=zero_init)


@pytest.mark.parametrize(
    ("offload", "dtype"), [("param,optimizer", torch.float), ("optimizer", torch.bfloat16), ("", torch.half)]
)
def test_offload_and_precision_on_three_ranks(offload, dtype):
    check_training(tiny_lm, ds_config(offload, dtype, 2, **SIZES["streamed"]), text_batches(4, 3))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("sizes", ["kept", "one module at a time"])
def test_lora_with_checkpointing(reentrant, sizes):
    check_training(tiny_lm, ds_config(**SIZES[sizes]), wrap=checkpointed(reentrant, lora))


@needs(deepspeed=">=0.14,<0.19.3")
def test_stock_fails_lora_with_non_reentrant_checkpointing():
    with pytest.raises(RanksFailed, match="CheckpointError"):
        check_training(tiny_lm, wrap=checkpointed(False, lora), skip=["gathering"])


def test_one_rank():
    check_training(tiny_lm, batches=text_batches(3, 1))


@needs(deepspeed=">=0.20")
@pytest.mark.parametrize("fix", FIXES | START_FIXES)
def test_any_fix_can_be_skipped(fix):
    check_training(tiny_lm, skip=[fix])
