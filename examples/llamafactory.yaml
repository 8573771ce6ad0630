# A LLaMA-Factory run on its Megatron backend: USE_MCA=1 llamafactory-cli train llamafactory.yaml
# It has a mistake, which `trainshape check` finds.
model_name_or_path: Qwen/Qwen2.5-7B
stage: sft
do_train: true
finetuning_type: full

dataset: alpaca_en_demo
template: qwen
cutoff_len: 8192
output_dir: saves/qwen2.5-7b

per_device_train_batch_size: 1
gradient_accumulation_steps: 16
learning_rate: 1.0e-5
bf16: true

tensor_model_parallel_size: 8
sequence_parallel: true
use_distributed_optimizer: true
