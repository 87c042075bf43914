# FSDP2 on two machines with 8 GPUs each. Launch on each machine with its own --machine_rank, and pass the first
# machine's address as --main_process_ip.
# FSDP2 needs an output_dir that the machines share, which Umbel checks before training. Without shared storage, add
# --multi_gpu to train with DDP. Each machine then keeps a copy of every checkpoint.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
