"""Layers, adapters and Trainer features that handle weights in their own ways."""

import peft
import pytest
import torch
import transformers
from harness import (
    SIZES,
    VOCABULARY,
    assert_same,
    check_training,
    ds_config,
    lora,
    partitioned,
    seeded,
    start_engine,
    text_batches,
    tiny_lm,
    training_arguments,
)
from torch import nn

import zero3_shim
from zero3_shim.rehearse.parity import Outcome, model_loss, to_device, train_plain, whole_weights
from zero3_shim.rehearse.ranks import run_alone, run_ranks


class TorchLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1))
        self.recurrent = nn.RNN(8, 8, batch_first=True)
        self.scales = nn.ParameterList([torch.ones(8), torch.tensor(0.5)])

    def forward(self, input_ids, labels):
        hidden = self.recurrent(self.convolution(self.attention(self.embed(input_ids)).mT).mT)[0]
        logits = (hidden * self.scales[0] * self.scales[1]) @ self.embed.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("sizes", ["kept", "one module at a time"])
def test_torch_layers_and_a_penalty_on_all_weights(sizes):
    def loss_of(model, batch):
        return model_loss(model, batch) + sum(param.square().sum() for param in model.parameters()) / 100

    check_training(TorchLayers, ds_config(**SIZES[sizes]), zero_init=False, loss_of=loss_of)


ADAPTERS = {
    "dora": lambda model: lora(model, use_dora=True),
    "modules_to_save": lambda model: lora(model, target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "embedding": lambda model: lora(model, target_modules=["embed_tokens"]),
    "ia3": lambda model: peft.get_peft_model(model, peft.IA3Config()),
    "prompt": lambda model: peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_other_adapters_added_after_patch(adapter):
    def wrap(model):
        return ADAPTERS[adapter](zero3_shim.patch(model))

    check_training(tiny_lm, ds_config(**SIZES["streamed"]), wrap=wrap, patch=False)


def test_backward_called_on_the_loss():
    def job():
        engine = start_engine(zero3_shim.patch(partitioned(tiny_lm, ds_config())), ds_config())
        for by_rank in text_batches():
            model_loss(engine, to_device(by_rank[engine.global_rank], engine.device, torch.float)).backward()
            engine.step()
        return Outcome(weights=whole_weights(engine.module))

    assert_same(run_alone(lambda: train_plain(seeded(tiny_lm), text_batches())), run_ranks(job)[0])


def test_zero_stage_2_is_left_alone():
    check_training(tiny_lm, ds_config(stage=2), zero_init=False)


def test_a_compiled_model():
    def compiled(model):
        model.model.layers[0].compile(backend="eager")
        return model

    check_training(tiny_lm, ds_config(**SIZES["streamed"]), wrap=compiled)


def test_generating_in_evaluation_and_loading_the_best_checkpoint(tmp_path):
    def build():
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 1, "num_heads": 2, "vocab_size": VOCABULARY}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))

    def job():
        options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "lateness", "greater_is_better": False}
        arguments = training_arguments(ds_config(), tmp_path, transformers.Seq2SeqTrainingArguments, **options)
        arguments.predict_with_generate = True
        model, steps = zero3_shim.patch(partitioned(build, ds_config())), iter(range(9))
        samples = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 35).view(8, 4)]
        data = {"train_dataset": samples, "eval_dataset": samples[:4]}
        trainer = transformers.Seq2SeqTrainer(
            model, arguments, **data, compute_metrics=lambda _: {"lateness": next(steps)}
        )
        trainer.train()
        return Outcome(weights=whole_weights(model))

    final = run_ranks(job)[0]
    best = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "checkpoint-1")
    assert_same(Outcome(weights=whole_weights(best)), final)
