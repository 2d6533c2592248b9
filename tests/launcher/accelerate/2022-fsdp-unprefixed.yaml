compute_environment: LOCAL_MACHINE
deepspeed_config: {}
distributed_type: FSDP
fsdp_config:
  min_num_params: 100000000.0
  offload_params: false
  sharding_strategy: 2
main_process_ip: null
mixed_precision: no
num_processes: 6
use_cpu: false
