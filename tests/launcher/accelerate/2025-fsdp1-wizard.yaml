debug: false
distributed_type: FSDP
enable_cpu_affinity: true
fsdp_config:
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_forward_prefetch: false
  fsdp_min_num_params: 5000
  fsdp_reshard_after_forward: HYBRID_SHARD
  fsdp_version: 1
machine_rank: 1
main_process_ip: node0
num_machines: 2
num_processes: 8
same_network: false
