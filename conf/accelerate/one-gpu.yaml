# accelerate launch --config_file conf/accelerate/one-gpu.yaml -m finetune train ...
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
gpu_ids: '0'
# train.precision chooses the precision.
mixed_precision: 'no'
use_cpu: false
