"""Small copies of configs, and the thresholds that go with them."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from zero3_shim.rehearse import ds_config, sizes
from zero3_shim.rehearse.defaults import default_config
from zero3_shim.rehearse.staging import miniature_of
from zero3_shim.rehearse.subject import from_config


def shrunk(config, folder):
    miniature = miniature_of(from_config(config, None), folder, None)
    assert miniature.parameters < 8e6
    return miniature, transformers.AutoConfig.from_pretrained(folder / "model")


def test_tied_weights_grouped_heads_and_every_kind_of_attention_stay(tmp_path):
    _, config = shrunk(default_config("gemma3_text"), tmp_path)
    assert set(config.layer_types) == {"sliding_attention", "full_attention"}
    assert config.num_hidden_layers == 3
    assert config.tie_word_embeddings
    assert config.num_key_value_heads < config.num_attention_heads


def test_layers_that_a_threshold_or_a_period_places_stay(tmp_path):
    _, config = shrunk(transformers.DeepseekV3Config(first_k_dense_replace=3), tmp_path / "threshold")
    assert 3 < config.num_hidden_layers < 8
    assert config.num_experts_per_tok < config.n_routed_experts
    _, config = shrunk(transformers.JambaConfig(), tmp_path / "period")
    assert len(set(config.layers_block_type)) == 2


def test_ranks_get_different_modalities_and_words(tmp_path):
    miniature, _ = shrunk(default_config("qwen2_5_vl"), tmp_path)
    first, second = (miniature.inputs.batch(0, rank) for rank in range(2))
    assert ("pixel_values" in first, "pixel_values" in second) == (True, False)
    assert "pixel_values" in miniature.inputs.batch(1, 1)
    assert len(second["input_ids"].unique()) <= 2 < len(first["input_ids"].unique())
    torch.testing.assert_close(first, miniature.inputs.batch(0, 0))
    assert miniature.notes == []


def test_a_tower_that_no_batch_reaches_is_named(tmp_path):
    assert shrunk(default_config("video_llava"), tmp_path)[0].notes == ["no batch reaches model.video_tower"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from([32, 64, 80, 96, 128]), st.integers(1, 16), st.integers(1, 8), st.integers(100, 30000))
def test_heads_keep_their_size_and_their_grouping(head_size, groups, per_group, mlp):
    hidden = head_size * groups * per_group
    text = {"hidden_size": hidden, "num_attention_heads": groups * per_group, "num_key_value_heads": groups}
    config = {"projection_dim": hidden, "text_config": text | {"intermediate_size": mlp}}
    sizes.narrow(config, keep_mlp_ratio=False)
    text = config["text_config"]
    assert config["projection_dim"] == text["hidden_size"] == head_size * text["num_attention_heads"] <= 256
    assert text["num_attention_heads"] % text["num_key_value_heads"] == 0
    assert (text["num_attention_heads"] == text["num_key_value_heads"]) == (per_group == 1)


@pytest.mark.parametrize(
    "written", [{}, {"stage3_param_persistence_threshold": "auto"}, {"param_persistence_threshold": 1e6}]
)
def test_thresholds_leave_every_matrix_partitioned(written):
    adapted = ds_config.adapt({"zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8, **written}}, None, 2)
    zero = ds_config.scaled(adapted, parameters=80_000, smallest_matrix=512, keep_auto=True)["zero_optimization"]
    assert zero["stage3_param_persistence_threshold"] < 512
    assert "param_persistence_threshold" not in zero
    assert max(zero["reduce_bucket_size"], zero["stage3_max_live_parameters"], zero["sub_group_size"]) < 40_000


def test_a_config_cannot_make_the_rehearsal_write_elsewhere():
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/nvme"}}
    adapted = ds_config.adapt({"zero_optimization": zero, "tensorboard": {"output_path": "/logs"}}, None, 2)
    assert "/" not in str(adapted.values)
    assert len(adapted.notes) == 2
