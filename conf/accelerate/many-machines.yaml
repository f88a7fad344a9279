# On each machine, with its own rank from 0 and the address of machine 0:
# accelerate launch --config_file conf/accelerate/many-machines.yaml --machine_rank 0 --main_process_ip ADDRESS \
#     -m finetune train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
# One for each GPU, over all machines.
num_processes: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
# train.precision chooses the precision.
mixed_precision: 'no'
use_cpu: false
