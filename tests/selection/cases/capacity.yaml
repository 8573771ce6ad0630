shapes:
  - {name: h100-1x8}
  - {name: h100-2x4, node_count: 2, accelerator_count: 4, max_supported_context_length: 8192}
  - {name: h200-1x4, accelerator_type: H200, accelerator_count: 4}
  - {name: h200-2x8, accelerator_type: H200, node_count: 2, max_supported_context_length: 8192}
  - {name: b200-fast, accelerator_type: B200, node_count: 4,
     evidence: {kind: RUN, uri: u, tokens_per_second_per_accelerator: 3000}}
  - {name: a100-slow, accelerator_type: NVIDIA_A100_80GB, node_count: 4,
     evidence: {kind: RUN, uri: u, tokens_per_second_per_accelerator: 500}}
  - {name: rival/private, public: false, accelerator_type: L4}
cases:
  a shape must be for a listed pool: {request: {capacity: [{accelerator_type: H100}]}, expect: h100-1x8}
  pools have no order of preference:
    {request: {capacity: [{accelerator_type: H100}, {accelerator_type: h200}]}, expect: h200-1x4}
  the job's accelerators do:
    request:
      accelerator_type: H100
      alternative_accelerator_types: [H200]
      capacity: [{accelerator_type: H200}, {accelerator_type: H100}]
    expect: h100-1x8
  the H100s are full and two H200 nodes are free:
    request:
      max_seq_len: 8192
      capacity: [{accelerator_type: H100, free_nodes: 0}, {accelerator_type: H200, free_nodes: 2}]
    expect: h200-2x8
  small nodes: {request: {capacity: [{accelerator_type: H100, accelerators_per_node: 4}]}, expect: h100-2x4}
  two pools are not added up:
    request:
      max_seq_len: 8192
      capacity: [{accelerator_type: H100, free_nodes: 1}, {accelerator_type: H100, free_nodes: 1}]
    error: NO_CAPACITY
  a pin must fit too:
    request:
      training_shape: accounts/acme/trainingShapes/h200-2x8
      capacity: [{accelerator_type: H200, free_nodes: 1}]
    error: NO_CAPACITY
  a job with no shape is a miss, whatever is free:
    {request: {max_seq_len: 9000, capacity: [{accelerator_type: H100, free_nodes: 0}]}, expect: miss}
  another account's shape is not worth waiting for:
    {request: {accelerator_type: L4, capacity: [{accelerator_type: L4, free_nodes: 0}]}, expect: miss}
  the cheapest token, then the cheapest hour:
    request:
      ranking: CHEAPEST
      max_alternatives: 10
      capacity:
        - {accelerator_type: H100, price_per_accelerator_hour: 2}
        - {accelerator_type: H200, price_per_accelerator_hour: 4.5}
        - {accelerator_type: B200, price_per_accelerator_hour: 5}
        - {accelerator_type: NVIDIA_A100_80GB, price_per_accelerator_hour: 1}
    expect: b200-fast
    alternatives: [a100-slow, h100-1x8, h100-2x4, h200-1x4, h200-2x8]
  the price is that of a pool which has room:
    request:
      ranking: CHEAPEST
      capacity:
        - {accelerator_type: H100, price_per_accelerator_hour: 0.1, free_nodes: 0}
        - {accelerator_type: H100, price_per_accelerator_hour: 3}
        - {accelerator_type: H200, price_per_accelerator_hour: 4}
    expect: h200-1x4
  cheapest needs pools: {request: {ranking: CHEAPEST}, error: INVALID_REQUEST}
  cheapest needs every price:
    request:
      ranking: CHEAPEST
      capacity: [{accelerator_type: H100, price_per_accelerator_hour: 1}, {accelerator_type: H200}]
    error: INVALID_REQUEST
  a pool needs a type: {request: {capacity: [{free_nodes: 1}]}, error: INVALID_REQUEST}
  a misspelled type is not a full pool: {request: {capacity: [{accelerator_type: H1000}]}, error: UNKNOWN_ACCELERATOR}
  a negative count: {request: {capacity: [{accelerator_type: H100, free_nodes: -1}]}, error: INVALID_REQUEST}
  a price that is no number:
    {request: {capacity: [{accelerator_type: H100, price_per_accelerator_hour: .nan}]}, error: INVALID_REQUEST}
