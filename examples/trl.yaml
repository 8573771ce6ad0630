# A TRL run: accelerate launch --config_file accelerate.yaml -m trl.scripts.sft --config trl.yaml
model_name_or_path: Qwen/Qwen3-8B
dtype: bfloat16
dataset_name: trl-lib/Capybara
output_dir: qwen3-8b-sft
max_length: 4096
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
bf16: true
use_liger_kernel: true
