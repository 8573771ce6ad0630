shapes:
  - {name: small}
  - {name: moved, node_count: 2}
  - {name: pulled, node_count: 3}
  - {name: drafted, node_count: 4}
later:
  - {name: moved, node_count: 2, accelerator_type: H200}
  - {name: drafted, node_count: 4, accelerator_type: B200, evidence: null}
revoke: [pulled]
cases:
  a shape means its latest: {request: {training_shape: accounts/acme/trainingShapes/moved}, expect: moved@2}
  so does latest:
    {request: {training_shape: accounts/acme/trainingShapes/moved/versions/latest}, expect: moved@2}
  a superseded version can be pinned:
    {request: {training_shape: accounts/acme/trainingShapes/moved/versions/1}, expect: moved}
  but is no candidate otherwise:
    {request: {training_shape: accounts/acme/trainingShapes/moved, accelerator_type: H100}, expect: miss}
  a pin bends no constraint:
    {request: {training_shape: accounts/acme/trainingShapes/small, max_seq_len: 5000}, expect: miss}
  not even the model:
    {request: {training_shape: accounts/acme/trainingShapes/small, base_model: other}, expect: miss}
  a revoked version: {request: {training_shape: accounts/acme/trainingShapes/pulled/versions/1}, expect: miss}
  a draft: {request: {training_shape: accounts/acme/trainingShapes/drafted/versions/2}, expect: miss}
  a newer draft hides nothing: {request: {training_shape: accounts/acme/trainingShapes/drafted}, expect: drafted}
  no such version: {request: {training_shape: accounts/acme/trainingShapes/small/versions/99999999999}, expect: miss}
  a malformed pin: {request: {training_shape: small}, error: INVALID_NAME}
