distributed_type: MULTI_CPU
ipex_config:
  ipex: false
machine_rank: 0
main_process_ip: node0
main_process_port: 12345
mpirun_config:
  mpirun_ccl: '0'
  mpirun_hostfile: ~/hosts
num_machines: 3
num_processes: 6
use_cpu: true
