"""TRL gathers weights for itself in places; that keeps working on a patched model."""

import pytest
import torch
import transformers
from datasets import Dataset
from harness import VOCABULARY, assert_same, device, ds_config, lora, partitioned, seeded, start_engine, tiny_lm
from tokenizers import Tokenizer, models, pre_tokenizers

import zero3_shim
from zero3_shim.rehearse.parity import Outcome, whole_weights
from zero3_shim.rehearse.ranks import run_alone, run_ranks
from zero3_shim.rehearse.trainer import training_arguments

trl = pytest.importorskip("trl") if transformers.__version__ >= "5" else pytest.skip("TRL", allow_module_level=True)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer  # noqa: E402
from trl.models import unwrap_model_for_generation  # noqa: E402

TEXTS = [" ".join(f"w{(7 * row + 3 * column) % 60 + 3}" for column in range(5)) for row in range(12)]


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def train(method, adapters, folder):
    """Each step sees the whole data set, so that the order of the samples does not matter."""
    distributed, config = torch.distributed.is_initialized(), ds_config()
    config["train_micro_batch_size_per_gpu"] = "auto"
    settings = {"bf16": False, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    settings |= {"per_device_train_batch_size": 2 if distributed else 4, "deepspeed": config if distributed else None}

    def model():
        return zero3_shim.patch(partitioned(tiny_lm, ds_config())) if distributed else seeded(tiny_lm)

    policy = model()
    policy = seeded(lambda: lora(policy)) if adapters else policy
    initial = whole_weights(policy)
    if method == "sft":
        data = Dataset.from_dict({"text": TEXTS[:4]})
        arguments = training_arguments(folder, SFTConfig, **settings)
        trainer = SFTTrainer(policy, arguments, train_dataset=data, processing_class=tokenizer())
    else:
        pairs = {"prompt": TEXTS[:4], "chosen": [f" {t}" for t in TEXTS[4:8]], "rejected": [f" {t}" for t in TEXTS[8:]]}
        options = {"train_dataset": Dataset.from_dict(pairs), "processing_class": tokenizer()}
        reference = None if adapters else model()
        trainer = DPOTrainer(policy, reference, training_arguments(folder, DPOConfig, **settings), **options)
    trainer.train()
    trainer.save_model()
    return Outcome(weights=whole_weights(policy), initial=initial)


@pytest.mark.parametrize("adapters", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trainers(method, adapters, tmp_path):
    expected = run_alone(lambda: train(method, adapters, str(tmp_path / "plain")))
    assert_same(expected, run_ranks(lambda: train(method, adapters, str(tmp_path / "zero3")))[0], 0.01)
    sizes = [next((tmp_path / run).glob("*.safetensors")).stat().st_size for run in ("plain", "zero3")]
    assert sizes[0] == sizes[1]


def test_unwrapping_for_generation():
    from accelerate import Accelerator, DeepSpeedPlugin

    def generate(model, where):
        return model.generate(torch.tensor([[5, 9]], device=where), max_new_tokens=4, do_sample=False).tolist()

    def job():
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=ds_config()))
        engine = start_engine(zero3_shim.patch(partitioned(tiny_lm, ds_config())), ds_config())
        with unwrap_model_for_generation(engine, accelerator) as model:
            inside = generate(model, device())
        return inside, generate(model, device())

    assert run_ranks(job) == [(generate(seeded(tiny_lm), "cpu"),) * 2] * 2
