"""Fine-tunes a causal language model on Python's reference manual, which ships with Python. Run it with `deepspeed`."""

import argparse
from pydoc_data.topics import topics

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import zero3_shim

LENGTH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--deepspeed", required=True, metavar="CONFIG")
    parser.add_argument("--output", required=True)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--local_rank", help="set by the launcher")
    options = parser.parse_args()

    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        # DeepSpeed would spend minutes compiling a shared-memory op that training never calls.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.init_distributed()  # on GPUs, TrainingArguments does this
    # The arguments come first, so that the model is partitioned as it loads.
    arguments = TrainingArguments(
        options.output,
        deepspeed=options.deepspeed,
        use_cpu=on_cpu,
        bf16=not on_cpu and torch.cuda.is_bf16_supported(),
        per_device_train_batch_size=1,
        max_steps=options.steps,
        learning_rate=2e-5,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = zero3_shim.patch(AutoModelForCausalLM.from_pretrained(options.model))

    tokens = torch.tensor([token for text in topics.values() for token in tokenizer(text, verbose=False).input_ids])
    samples = [{"input_ids": ids, "labels": ids} for ids in tokens.split(LENGTH)[:-1]]
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output)
        print(zero3_shim.report(model))


if __name__ == "__main__":
    main()
