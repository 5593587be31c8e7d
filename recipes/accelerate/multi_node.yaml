# Two machines with eight GPUs each; num_processes counts all of them. --output_dir must be on a disk that they share.
# On each machine, with RANK 0 or 1 and the address of machine 0:
#   accelerate launch --config_file recipes/accelerate/multi_node.yaml --machine_rank RANK --main_process_ip ADDRESS \
#       recipes/grpo_wordle.py --output_dir SHARED_FOLDER
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
mixed_precision: bf16
rdzv_backend: static
same_network: true
use_cpu: false
