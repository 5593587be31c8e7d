# One machine, one process for each GPU. Each process plays its own share of the batch.
#   accelerate launch --config_file recipes/accelerate/multi_gpu.yaml --num_processes 4 recipes/grpo_wordle.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 8
machine_rank: 0
mixed_precision: bf16
rdzv_backend: static
same_network: true
use_cpu: false
