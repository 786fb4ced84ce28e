# accelerate launch --config_file accelerate.yaml train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
machine_rank: 0
num_processes: 8  # GPUs on all machines together
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: none  # or cpu
  offload_param_device: none  # or cpu
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
