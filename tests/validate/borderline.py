"""Configs on either side of a rule's edge, for the branches that the rule's own example does not reach."""

from zero3_shim.validate.rule import Example
from zero3_shim.validate.values import ABSENT

Z = "zero_optimization"
CPU = {f"{Z}.offload_optimizer.device": "cpu"}
NVME = {f"{Z}.offload_optimizer": {"device": "nvme", "nvme_path": "swap"}}
PARAM_NVME = {f"{Z}.offload_param": {"device": "nvme", "nvme_path": "swap", "buffer_size": 2e6, "max_in_cpu": 0}}
ADAMW = {"optimizer.type": "AdamW", "optimizer.params.lr": "auto"}
WARM = {"scheduler.type": "WarmupLR", "scheduler.params.warmup_max_lr": 2e-5, "scheduler.params.warmup_num_steps": 2}
ZENFLOW = {"select_strategy": "step", "select_interval": 2, "update_interval": 1}
BF16_MASTER = {"bf16.enabled": True, "bf16.bf16_master_weights_and_grads": True}
BLOCK = {"deepspeed_config.zero_stage": 3, "deepspeed_config.zero3_save_16bit_model": True}


def plain(settings, **args):
    return Example(settings, "deepspeed", world_size=1, args=args)


def trainer(settings, **args):
    return Example(settings, world_size=1, args=args)


def accelerate(settings, **args):
    return Example(settings, "accelerate", world_size=1, args=args)


CONFIGS = {
    "null optimizer offload": trainer({f"{Z}.offload_optimizer": None}),
    "null optimizer offload with a block": trainer({f"{Z}.offload_optimizer": None, **ADAMW}),
    "null parameter offload": trainer({f"{Z}.offload_param": None}),
    "auto offload block, plain": plain({f"{Z}.offload_optimizer": "auto"}),
    "offload at stage 0, trainer": trainer({f"{Z}.stage": 0, **CPU}),
    "offload at stage 0, torch adam": plain({f"{Z}.stage": 0, **CPU, "optimizer.params.torch_adam": True}),
    "offload at stage 1": trainer({f"{Z}.stage": 1, **CPU}),
    "cpu_offload, trainer": trainer({f"{Z}.cpu_offload": True}),
    "cpu_offload with a block": trainer({f"{Z}.cpu_offload": True, **ADAMW}),
    "cpu_offload false beside a block": trainer({f"{Z}.cpu_offload": False, **CPU}),
    "adafactor with offload": trainer(CPU, optim="adafactor"),
    "adagrad with offload": trainer(CPU, optim="adagrad"),
    "bf16 master weights and states": plain({**BF16_MASTER, "bf16.bf16_optimizer_states": True}),
    "bf16 master weights at stage 2": plain({**BF16_MASTER, f"{Z}.stage": 2}),
    "bf16 states alone": plain({"bf16.enabled": True, "bf16.bf16_optimizer_states": True}),
    "fp16 master weights": plain({"fp16.enabled": True, "fp16.fp16_master_weights_and_grads": True}),
    "parameters on nvme without a path": plain({f"{Z}.offload_param.device": "nvme"}),
    "nvme at stage 2 without a path": plain({f"{Z}.stage": 2, f"{Z}.offload_optimizer.device": "nvme"}),
    "three nvme buffers": plain({**NVME, f"{Z}.offload_optimizer.buffer_count": 3}),
    "pipelined nvme": plain(
        {
            **NVME,
            f"{Z}.sub_group_size": 1e6,
            f"{Z}.offload_optimizer.pipeline_read": True,
            f"{Z}.offload_optimizer.pipeline_write": True,
        }
    ),
    "no parameter buffers": trainer({**PARAM_NVME, f"{Z}.offload_param.buffer_count": 0}),
    "ratio without offload": plain({f"{Z}.offload_optimizer": {"device": "none", "ratio": 0.5}}),
    "ratio with the script's optimizer": trainer(
        {**CPU, f"{Z}.offload_optimizer.ratio": 0.5, "zero_force_ds_cpu_optimizer": False}
    ),
    "ratio without bias correction": plain(
        {**CPU, f"{Z}.offload_optimizer.ratio": 0.5, "optimizer.params.bias_correction": False}
    ),
    "super_offload at stage 2": plain({**CPU, f"{Z}.stage": 2, f"{Z}.offload_optimizer.super_offload": True}),
    "zenflow at stage 2 without offload": plain({f"{Z}.stage": 2, f"{Z}.zenflow": ZENFLOW}),
    "zenflow without an interval": plain({**CPU, f"{Z}.zenflow": {"select_strategy": "step"}}),
    "zenflow intervals out of order": plain({**CPU, f"{Z}.zenflow": ZENFLOW | {"update_interval": 4}}),
    "zenflow offload without overlap": plain(
        {**CPU, f"{Z}.zenflow": ZENFLOW | {"offload": True}, f"{Z}.overlap_comm": False}
    ),
    "reflow in fp32": plain({**CPU, f"{Z}.reflow": {}}),
    "boolean zero, trainer": trainer({Z: True}),
    "boolean zero, plain": plain({Z: True}),
    "bf16 in the file and fp16 in the arguments": trainer({"bf16.enabled": True}, fp16=True),
    "bf16 off in the file": trainer({"bf16.enabled": False}, bf16=True),
    "predivide": plain({"gradient_predivide_factor": 2}),
    "prescale at stage 2": plain({f"{Z}.stage": 2, "prescale_gradients": True}),
    "prescale at stage 1": plain({f"{Z}.stage": 1, "prescale_gradients": True}),
    "prescale without reduce_scatter": plain({f"{Z}.reduce_scatter": False, "prescale_gradients": True}),
    "legacy stage 1": plain({f"{Z}.legacy_stage1": True}),
    "summed gradients": plain({"gradient_allreduce_op": "sum"}),
    "no gradient norm": plain({f"{Z}.compute_grad_norm": False}),
    "quantized gradients without reduce_scatter": plain(
        {f"{Z}.zero_quantized_gradients": True, f"{Z}.reduce_scatter": False}
    ),
    "hpz above the world size": plain({f"{Z}.zero_hpz_partition_size": 8}),
    "no batch key, trainer": trainer({"train_micro_batch_size_per_gpu": ABSENT}),
    "only the whole batch, trainer": trainer({"train_micro_batch_size_per_gpu": ABSENT, "train_batch_size": "auto"}),
    "only the whole batch, accelerate": accelerate(
        {"train_micro_batch_size_per_gpu": ABSENT, "train_batch_size": "auto"}
    ),
    "accumulation left to deepspeed": plain({"train_batch_size": 2}),
    "accumulation left to accelerate": accelerate(
        {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": ABSENT}
    ),
    "accumulation left out, trainer": trainer({"gradient_accumulation_steps": ABSENT}, gradient_accumulation_steps=2),
    "whole batch against the arguments": trainer(
        {"train_batch_size": 4}, per_device_train_batch_size=1, gradient_accumulation_steps=2
    ),
    "lower-case sgd": plain({"optimizer.type": "sgd", "zero_allow_untested_optimizer": True}),
    "one-bit adam": plain({"optimizer.type": "OneBitAdam", "zero_allow_untested_optimizer": True}),
    "sgd at stage 0": plain({"optimizer.type": "SGD", f"{Z}.stage": 0}),
    "sgd, trainer": trainer({**ADAMW, "optimizer.type": "SGD"}),
    "max_grad_norm parameter": plain({"optimizer.params.max_grad_norm": 1}),
    "amsgrad": plain({"optimizer.params.amsgrad": True}),
    "adamw_mode with offload": plain({**CPU, "optimizer.params.adamw_mode": True}),
    "adam_w_mode with offload": plain({**CPU, "optimizer.type": "Adam", "optimizer.params.adam_w_mode": False}),
    "quoted lr": plain({"optimizer.params.lr": "2e-5"}),
    "one beta": plain({"optimizer.params.betas": 0.9}),
    "scheduler without a type, trainer": trainer({"scheduler.params.warmup_num_steps": "auto"}),
    "scheduler without params": plain({"scheduler.type": "WarmupLR"}),
    "cosine with a peak": plain({**WARM, "scheduler.type": "WarmupCosineLR", "scheduler.params.total_num_steps": 9}),
    "warm-up as a float, plain": plain({**WARM, "scheduler.params.warmup_num_steps": 2.0}),
    "warm-up as a float, trainer": trainer({**WARM, "scheduler.params.warmup_num_steps": 2.0}, warmup_steps=2),
    "a torch scheduler": plain({"scheduler": {"type": "StepLR", "params": {"step_size": 5}}}),
    "betas against the arguments": trainer({**ADAMW, "optimizer.params.betas": [0.9, 0.95]}, adam_beta2=0.999),
    "auto betas, accelerate": accelerate({"optimizer.params.betas": "auto"}),
    "auto without the prefix": trainer({f"{Z}.prefetch_bucket_size": "auto"}),
    "auto prefetch at stage 2": trainer({f"{Z}.stage": 2, f"{Z}.stage3_prefetch_bucket_size": "auto"}),
    "auto steps_per_print, trainer": trainer({"steps_per_print": "auto"}),
    "auto bucket, plain": plain({f"{Z}.reduce_bucket_size": "auto", "bf16.enabled": "auto"}),
    "auto lr, plain": plain({"optimizer.params.lr": "auto"}),
    "both spellings": plain({f"{Z}.max_live_parameters": 1e9, f"{Z}.stage3_max_live_parameters": 1e9}),
    "steps_per_print 0": plain({"steps_per_print": 0}),
    "steps_per_print 0, trainer": trainer({"steps_per_print": 0}),
    "null clipping": plain({"gradient_clipping": None}),
    "bad accumulation dtype": plain({"data_types.grad_accum_dtype": "float64"}),
    "quoted precision, trainer": trainer({"bf16.enabled": "true"}, bf16=True),
    "quoted stage, plain": plain({f"{Z}.stage": "3"}),
    "quoted accumulation, trainer": trainer({"gradient_accumulation_steps": "1"}),
}
LAUNCHES = {
    "inline offload": trainer({**BLOCK, "deepspeed_config.offload_optimizer_device": "CPU"}),
    "a device that is none": accelerate({**BLOCK, "deepspeed_config.offload_optimizer_device": "gpu"}),
    "a device of false": accelerate({**BLOCK, "deepspeed_config.offload_param_device": False}),
    "stage auto": accelerate({**BLOCK, "deepspeed_config.zero_stage": "auto"}),
    "quoted numbers": accelerate(
        {**BLOCK, "deepspeed_config.zero_stage": "3", "deepspeed_config.gradient_clipping": "1"}
    ),
    "clipping none": accelerate({**BLOCK, "deepspeed_config.gradient_clipping": "none"}),
    "clipping against the arguments": trainer({**BLOCK, "deepspeed_config.gradient_clipping": 0.5}, max_grad_norm=1.0),
    "precision from both": trainer({**BLOCK, "mixed_precision": "bf16"}, bf16=True),
    "precision against the arguments": trainer({**BLOCK, "mixed_precision": "bf16"}, bf16=False),
    "precision only in the arguments": trainer({**BLOCK, "mixed_precision": "no"}, bf16=True),
    "another precision in the arguments": trainer({**BLOCK, "mixed_precision": "fp16"}, bf16=True),
    "unknown type": accelerate({**BLOCK, "distributed_type": "ZERO"}),
}
