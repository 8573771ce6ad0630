shapes:
  - name: accounts/acme/trainingShapes/qwen3-0.6b-8k
    # It has no evidence, so it is a draft until `trainshape trial` validates it.
    snapshot:
      base_model: Qwen/Qwen3-0.6B
      trainer_mode: POLICY_TRAINER
      accelerator_type: NVIDIA_H100_80GB
      node_count: 1
      accelerator_count: 1
      max_supported_context_length: 8192
