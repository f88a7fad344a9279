# accelerate launch --config_file conf/accelerate/many-gpus.yaml --num_processes 4 -m finetune train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
# One for each GPU.
num_processes: 2
gpu_ids: all
# train.precision chooses the precision.
mixed_precision: 'no'
use_cpu: false
