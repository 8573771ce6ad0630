shapes:
  - {name: tiny-4bit, accelerator_count: 1, base_model_weight_precision: QLORA_4BIT}
  - {name: b-small, accelerator_count: 4, max_supported_context_length: 8192}
  - {name: a-small, accelerator_count: 4, max_supported_context_length: 8192, base_model_weight_precision: bf16}
  - {name: small-long, accelerator_count: 4, max_supported_context_length: 16384}
  - {name: old-short, node_count: 2, base_model_weight_precision: FP32}
  - {name: fast, node_count: 4, max_supported_context_length: 8192,
     evidence: {kind: RUN, uri: u, tokens_per_second_per_accelerator: 900.5}}
  - {name: slow, node_count: 3, max_supported_context_length: 8192,
     evidence: {kind: RUN, uri: u, tokens_per_second_per_accelerator: 900.25}}
  - {name: h200-fp8, accelerator_type: H200, node_count: 8, base_model_weight_precision: FP8}
later:
  - {name: young-short, node_count: 5}
cases:
  fewest accelerators, then context, then name, with quantized ones last:
    request: {max_alternatives: 10}
    expect: a-small
    alternatives: [b-small, small-long, old-short, slow, fast, young-short, tiny-4bit, h200-fp8]
  as many alternatives as were asked for:
    {request: {max_alternatives: 1}, expect: a-small, alternatives: [b-small]}
  four bits when nothing else fits: {request: {max_accelerator_count: 2}, expect: tiny-4bit}
  four bits when asked for: {request: {base_model_weight_precision: qlora_4bit}, expect: tiny-4bit}
  accelerator preference outranks precision:
    {request: {accelerator_type: H200, alternative_accelerator_types: [H100]}, expect: h200-fp8}
  smallest context, the newest first:
    request: {ranking: SMALLEST_CONTEXT, max_alternatives: 2}
    expect: young-short
    alternatives: [old-short, a-small]
  highest throughput, unknown last:
    request: {ranking: HIGHEST_THROUGHPUT, max_alternatives: 2}
    expect: fast
    alternatives: [slow, a-small]
