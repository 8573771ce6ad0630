models:
  - {base_model: acme/base, model_type: llama, parameter_count: 1000, num_attention_heads: 8}
  - {base_model: acme/tuned, derived_from: acme/base}
  - {base_model: acme/tuned-twice, derived_from: acme/tuned}
  - {base_model: acme/own-shape, derived_from: acme/base}
  - {base_model: acme/same-size, model_type: llama, parameter_count: 1000}
  - {base_model: acme/two-thirds, model_type: llama, parameter_count: 667, num_attention_heads: 12}
  - {base_model: acme/too-small, model_type: llama, parameter_count: 666}
  - {base_model: acme/larger, model_type: llama, parameter_count: 1001}
  - {base_model: acme/odd-heads, model_type: llama, parameter_count: 1000, num_attention_heads: 6}
  - {base_model: acme/other-type, model_type: qwen3, parameter_count: 1000}
  - {base_model: acme/grown, derived_from: acme/base, parameter_count: 1501}
  - {base_model: acme/grown-tuned, derived_from: acme/grown}
  - {base_model: acme/pruned-heads, derived_from: acme/base, num_attention_heads: 6}
shapes:
  - {name: base, trainer_sharding_scheme: {tensor_parallelism: 4}}
  - {name: own, base_model: acme/own-shape, node_count: 4, accelerator_type: H200}
  - {name: untyped, base_model: acme/unregistered, parameter_count: 1000}
  - {name: sizeless, base_model: acme/sizeless}
cases:
  exact: {request: {}, expect: base, match: EXACT}
  a fine-tune: {request: {base_model: acme/tuned}, expect: base, match: DERIVED}
  its fine-tune: {request: {base_model: acme/tuned-twice}, expect: base, match: DERIVED}
  a parent never gets its child's shape: {request: {accelerator_type: H200}, expect: miss}
  the match outranks size and accelerator preference:
    request: {base_model: acme/own-shape, accelerator_type: H100, alternative_accelerator_types: [H200]}
    expect: own
    match: EXACT
  compatible only when allowed: {request: {base_model: acme/same-size}, expect: miss}
  the same size:
    {request: {base_model: acme/same-size, allow_compatible: true}, expect: base, match: COMPATIBLE}
  up to half as large again:
    {request: {base_model: acme/two-thirds, allow_compatible: true}, expect: base, match: COMPATIBLE}
  more than that: {request: {base_model: acme/too-small, allow_compatible: true}, expect: miss}
  never a smaller model's: {request: {base_model: acme/larger, allow_compatible: true}, expect: miss}
  tp must divide the heads: {request: {base_model: acme/odd-heads, allow_compatible: true}, expect: miss}
  another type: {request: {base_model: acme/other-type, allow_compatible: true}, expect: miss}
  the compatible search keeps the accelerator:
    request: {base_model: acme/same-size, allow_compatible: true, accelerator_type: B200}
    expect: miss
  two unknown types are not the same type:
    request: {base_model: x, allow_compatible: true, model: {parameter_count: 1000}}
    expect: miss
  a customer's fine-tune:
    {request: {base_model: x, model: {derived_from: acme/tuned}}, expect: base, match: DERIVED}
  a fine-tune may be half as large again, with heads that tp divides:
    request: {base_model: x, model: {derived_from: acme/base, parameter_count: 1500, num_attention_heads: 12}}
    expect: base
    match: DERIVED
  a smaller fine-tune:
    {request: {base_model: x, model: {derived_from: acme/base, parameter_count: 1}}, expect: base, match: DERIVED}
  a fine-tune that says it is larger than that:
    {request: {base_model: x, model: {derived_from: acme/base, parameter_count: 1501}}, expect: miss}
  a fine-tune whose heads tp doesn't divide:
    {request: {base_model: x, model: {derived_from: acme/base, num_attention_heads: 6}}, expect: miss}
  a pin doesn't get round that:
    request:
      base_model: x
      model: {derived_from: acme/base, parameter_count: 9223372036854775807}
      training_shape: accounts/acme/trainingShapes/base
    expect: miss
  a registered fine-tune that is too large: {request: {base_model: acme/grown}, expect: miss}
  a fine-tune of that one: {request: {base_model: acme/grown-tuned}, expect: miss}
  a registered fine-tune with other heads: {request: {base_model: acme/pruned-heads}, expect: miss}
  a job that contradicts the shape of a registered fine-tune:
    {request: {base_model: acme/tuned, model: {parameter_count: 9000}}, expect: miss}
  a job can't shrink a registered fine-tune:
    {request: {base_model: acme/grown, model: {parameter_count: 1000}}, expect: miss}
  an ancestor of unknown size contradicts nothing:
    request: {base_model: x, model: {derived_from: acme/sizeless, parameter_count: 9000}}
    expect: sizeless
    match: DERIVED
  an ancestor's size may be inherited:
    {request: {base_model: x, model: {derived_from: acme/own-shape, parameter_count: 9000}}, expect: miss}
  a model's own shape is not held to the job's facts:
    {request: {model: {parameter_count: 9000}}, expect: base, match: EXACT}
  a customer's model by its facts:
    request: {base_model: x, allow_compatible: true, model: {model_type: llama, parameter_count: 900}}
    expect: base
    match: COMPATIBLE
  the largest parameter count:
    request:
      base_model: x
      allow_compatible: true
      model: {model_type: llama, parameter_count: 9223372036854775807}
    expect: miss
  the catalog's facts win: {request: {base_model: acme/larger, model: {derived_from: acme/base}}, expect: miss}
  a model derived from itself: {request: {base_model: x, model: {derived_from: x}}, expect: miss}
  facts about another model: {request: {model: {base_model: x}}, error: INVALID_REQUEST}
