accelerators:
  - accelerator_type: ACME_X1
    memory_gb: 64
    aliases:
      - x1
  - accelerator_type: ACME_X2
    vendor: NVIDIA
    memory_gb: 192
    precisions:
      - BF16
      - FP8
    usable_memory_mib: 190000
    slurm_gres: x2
    slurm_constraint: fast
    node_selector:
      example.com/gpu: x2
  - accelerator_type: AMD_MI300X_192GB
    vendor: AMD
    memory_gb: 192
    aliases:
      - AMD Instinct MI300X
      - AMD_Instinct_MI300X_OAM
      - MI300X
  - accelerator_type: AMD_MI325X_256GB
    vendor: AMD
    memory_gb: 256
    aliases:
      - AMD Instinct MI325X
      - AMD-Instinct-MI325X-OAM
  - accelerator_type: AMD_MI350X_288GB
    vendor: AMD
    memory_gb: 288
    aliases:
      - AMD Instinct MI350X
      - AMD-Instinct-MI350X-OAM
  - accelerator_type: AMD_MI355X_288GB
    vendor: AMD
    memory_gb: 288
    aliases:
      - AMD Instinct MI355X
      - AMD-Instinct-MI355X-OAM
  - accelerator_type: GOOGLE_TPU_V5P_95GB
    vendor: GOOGLE
    memory_gb: 95
    aliases:
      - TPU-V5P
      - tpu-v5p-slice
  - accelerator_type: GOOGLE_TPU_V6E_32GB
    vendor: GOOGLE
    memory_gb: 32
    aliases:
      - TPU-V6E
      - tpu-v6e-slice
  - accelerator_type: GOOGLE_TPU_V7X_192GB
    vendor: GOOGLE
    memory_gb: 192
    aliases:
      - TPU-V7X
      - tpu7x
  - accelerator_type: NVIDIA_A100_40GB
    vendor: NVIDIA
    memory_gb: 40
    aliases:
      - A100-40G
      - A100-40GB
      - A100-SXM4-40GB
      - NVIDIA A100-PCIE-40GB
      - NVIDIA A100-SXM4-40GB
      - nvidia-tesla-a100
  - accelerator_type: NVIDIA_A100_80GB
    vendor: NVIDIA
    memory_gb: 80
    aliases:
      - A100-80G
      - A100-80GB
      - A100-80GB-SXM
      - A100-SXM4-80GB
      - NVIDIA A100 80GB PCIe
      - NVIDIA A100-SXM4-80GB
      - a100l
  - accelerator_type: NVIDIA_A10G_24GB
    vendor: NVIDIA
    memory_gb: 24
    aliases:
      - A10G
      - NVIDIA A10G
  - accelerator_type: NVIDIA_B200_180GB
    vendor: NVIDIA
    memory_gb: 180
    aliases:
      - B200
      - NVIDIA B200
  - accelerator_type: NVIDIA_B300_288GB
    vendor: NVIDIA
    memory_gb: 288
    aliases:
      - B300
      - NVIDIA B300 SXM6 AC
  - accelerator_type: NVIDIA_GB200
    vendor: NVIDIA
    memory_gb: 186
    aliases:
      - GB200
  - accelerator_type: NVIDIA_GB300
    vendor: NVIDIA
    memory_gb: 279
    aliases:
      - GB300
  - accelerator_type: NVIDIA_H100_80GB
    vendor: NVIDIA
    memory_gb: 80
    aliases:
      - H100-MEGA
      - H100-SXM
      - NVIDIA H100 80GB HBM3
      - h100
      - nvidia-h100-mega-80gb
  - accelerator_type: NVIDIA_H100_96GB
    vendor: NVIDIA
    memory_gb: 96
  - accelerator_type: NVIDIA_H100_NVL_94GB
    vendor: NVIDIA
    memory_gb: 94
    aliases:
      - H100-NVL
      - NVIDIA H100 NVL
  - accelerator_type: NVIDIA_H100_PCIE_80GB
    vendor: NVIDIA
    memory_gb: 80
    aliases:
      - H100 PCIe
      - NVIDIA H100 PCIe
  - accelerator_type: NVIDIA_H200_141GB
    vendor: NVIDIA
    memory_gb: 141
    aliases:
      - H200
      - H200-SXM
      - NVIDIA H200
  - accelerator_type: NVIDIA_H200_NVL_141GB
    vendor: NVIDIA
    memory_gb: 141
    aliases:
      - NVIDIA H200 NVL
  - accelerator_type: NVIDIA_L40S_48GB
    vendor: NVIDIA
    memory_gb: 48
    aliases:
      - NVIDIA L40S
      - l40s
  - accelerator_type: NVIDIA_L4_24GB
    vendor: NVIDIA
    memory_gb: 24
    aliases:
      - L4
      - NVIDIA L4
  - accelerator_type: NVIDIA_RTX4090_24GB
    vendor: NVIDIA
    memory_gb: 24
    aliases:
      - NVIDIA GeForce RTX 4090
      - RTX 4090
      - RTX4090
  - accelerator_type: NVIDIA_RTXA6000_48GB
    vendor: NVIDIA
    memory_gb: 48
    aliases:
      - NVIDIA RTX A6000
      - RTX A6000
      - RTXA6000
      - a6000
  - accelerator_type: NVIDIA_T4_16GB
    vendor: NVIDIA
    memory_gb: 16
    aliases:
      - T4
      - Tesla T4
      - nvidia-tesla-t4
models:
  - base_model: acme/base
    model_type: llama
    parameter_count: 8000000000
    num_attention_heads: 32
  - base_model: acme/tuned
    derived_from: acme/base
  - base_model: own/moe
    model_type: deepseek_v3
    parameter_count: 671026404352
    num_attention_heads: 128
    num_hidden_layers: 61
    hidden_size: 7168
    intermediate_size: 18432
    num_key_value_heads: 128
    head_dim: 192
    vocab_size: 129280
    tie_word_embeddings: false
    max_position_embeddings: 163840
    num_experts: 256
    num_experts_per_token: 8
    moe_intermediate_size: 2048
    shared_expert_intermediate_size: 2048
    num_dense_layers: 3
    kv_lora_rank: 512
    q_lora_rank: 1536
    qk_rope_head_dim: 64
    v_head_dim: 128
    account: own
shapes:
  - name: accounts/acme/trainingShapes/draft
    public: false
    snapshot:
      base_model: acme/base
      parameter_count: 5
      trainer_mode: POLICY_TRAINER
      accelerator_type: NVIDIA_H100_80GB
      node_count: 1
      accelerator_count: 8
      max_supported_context_length: 4096
  - name: accounts/acme/trainingShapes/full
    public: true
    snapshot:
      base_model: acme/base
      trainer_mode: POLICY_TRAINER
      accelerator_type: ACME_X1
      node_count: 2
      accelerator_count: 8
      max_supported_context_length: 4096
      base_model_weight_precision: Bf16
      trainer_image_tag: "1.10"
      deployment_shape_version: accounts/acme/deploymentShapes/d/versions/v1
      deployment_image_tag: "2"
      trainer_sharding_scheme:
        tensor_parallelism: 2
        pipeline_parallelism: 2
        context_parallelism: 2
        expert_parallelism: 4
        sequence_parallelism: true
      labels:
        note: "é 'quoted'\t\\"
    evidence:
      kind: PUBLISHED
      uri: https://example.com/runs/1
      note: "n"
      tokens_per_second_per_accelerator: 0.1
  - name: accounts/acme/trainingShapes/rolled
    public: false
    snapshot:
      base_model: acme/base
      trainer_mode: POLICY_TRAINER
      accelerator_type: NVIDIA_H100_80GB
      node_count: 2
      accelerator_count: 8
      max_supported_context_length: 1024
    evidence:
      kind: RUN
      uri: "s3://é"
      note: "run succeeded succeeded at 1,024 tokens"
      tokens_per_second_per_accelerator: 0.1
  - name: accounts/gone/trainingShapes/kept
    public: true
    snapshot:
      base_model: acme/base
      trainer_mode: FORWARD_ONLY
      accelerator_type: NVIDIA_H100_80GB
      node_count: 1
      accelerator_count: 8
      max_supported_context_length: 4096
    evidence:
      kind: RUN
      uri: https://example.com/runs/1
  - name: accounts/own/trainingShapes/lora
    public: false
    snapshot:
      base_model: own/moe
      trainer_mode: LORA_TRAINER
      accelerator_type: ACME_X2
      node_count: 16
      accelerator_count: 8
      max_supported_context_length: 4096
      trainer_sharding_scheme:
        pipeline_parallelism: 2
        expert_parallelism: 64
      recipe:
        framework: megatron
        data_sharding: ZERO1
        optimizer: ADAM
        activation_checkpointing: FULL
        offload_optimizer: false
        micro_batch_size: 1
        global_batch_size: 512
        max_lora_rank: 16
        pipeline_layers:
          - 30
          - 31
    evidence:
      kind: RUN
      uri: https://example.com/runs/1
