# A shape is public, validated, and acme/base on 1 x 8 H100 at 4,096 tokens, unless it says
# otherwise (tests/support/catalogs.py). A request is for acme/base, unless it says otherwise.
shapes:
  - {name: h100}
  - {name: h100-long, node_count: 2, max_supported_context_length: 32768}
  - {name: h200-narrow, accelerator_type: H200, node_count: 3, accelerator_count: 4}
  - {name: forward, trainer_mode: FORWARD_ONLY}
  - {name: lora, trainer_mode: LORA_TRAINER, evidence: {kind: PUBLISHED, uri: "https://example.com"}}
  - {name: fp8, base_model_weight_precision: FP8, node_count: 4}
  - {name: deployed, node_count: 5, deployment_shape_version: accounts/a/deploymentShapes/d_1/versions/v2}
  - {name: draft, accelerator_type: B200, evidence: null}
cases:
  no constraint: {request: {}, expect: h100}
  the model is compared exactly: {request: {base_model: ACME/base}, expect: miss}
  a percent sign is no wildcard: {request: {base_model: "acme/%"}, expect: miss}
  a quote is only text: {request: {base_model: "x' OR '1'='1"}, expect: miss}
  a reference runs forward only: {request: {trainer_role: REFERENCE}, expect: forward}
  a LoRA policy: {request: {lora_rank: 8}, expect: lora}
  a LoRA reference: {request: {lora_rank: 8, trainer_role: REFERENCE}, expect: lora}
  a length that just fits: {request: {max_seq_len: 4096}, expect: h100}
  one token more: {request: {max_seq_len: 4097}, expect: h100-long}
  longer than any: {request: {max_seq_len: 32769}, expect: miss}
  the longest that can be asked: {request: {max_seq_len: 2147483647}, expect: miss}
  forced onto B200, it never gets an H100: {request: {accelerator_type: B200}, expect: miss}
  any spelling: {request: {accelerator_type: nvidia h200-141GB}, expect: h200-narrow}
  an ambiguous spelling: {request: {accelerator_type: a100}, error: AMBIGUOUS_ACCELERATOR}
  a MIG slice: {request: {accelerator_type: a100_1g.5gb}, error: AMBIGUOUS_ACCELERATOR}
  no fuzzy match: {request: {accelerator_type: H1000}, error: UNKNOWN_ACCELERATOR}
  a misspelt exclusion: {request: {excluded_accelerator_types: [H10]}, error: UNKNOWN_ACCELERATOR}
  an alternative accelerator:
    request: {accelerator_type: B200, alternative_accelerator_types: [H200, H100]}
    expect: h200-narrow
  alternatives alone constrain too: {request: {alternative_accelerator_types: [B200]}, expect: miss}
  an exclusion: {request: {excluded_accelerator_types: [h100]}, expect: h200-narrow}
  an exclusion beats a preference:
    request: {accelerator_type: H100, excluded_accelerator_types: [H100]}
    expect: miss
  few enough nodes: {request: {max_node_count: 2, max_seq_len: 8192}, expect: h100-long}
  too many nodes: {request: {max_node_count: 1, max_seq_len: 8192}, expect: miss}
  accelerators are counted on each node: {request: {max_accelerator_count: 4}, expect: h200-narrow}
  too many on a node: {request: {max_accelerator_count: 3}, expect: miss}
  precision ignores case: {request: {base_model_weight_precision: fp8}, expect: fp8}
  an unstated precision is not BF16: {request: {base_model_weight_precision: BF16}, expect: miss}
  any version of a deployment: {request: {deployment_shape: accounts/a/deploymentShapes/d_1}, expect: deployed}
  that version of it: {request: {deployment_shape: accounts/a/deploymentShapes/d_1/versions/v2}, expect: deployed}
  another version of it: {request: {deployment_shape: accounts/a/deploymentShapes/d_1/versions/v}, expect: miss}
  a prefix is another deployment: {request: {deployment_shape: accounts/a/deploymentShapes/d}, expect: miss}
  so is another case: {request: {deployment_shape: accounts/a/deploymentShapes/D_1}, expect: miss}
  run evidence: {request: {run_evidence_only: true}, expect: h100}
  published evidence is not a run: {request: {run_evidence_only: true, lora_rank: 1}, expect: miss}
