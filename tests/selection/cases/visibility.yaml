shapes:
  - {name: shared/open, node_count: 3}
  - {name: acme/open, node_count: 4}
  - {name: acme/private, public: false, node_count: 2}
  - {name: rival/private, public: false}
cases:
  no account sees only what is public: {request: {}, expect: shared/open}
  an account sees its own: {request: {account: acme}, expect: acme/private}
  and never another's: {request: {account: third}, expect: shared/open}
  public only: {request: {account: acme, public_only: true}, expect: shared/open}
  one owner's: {request: {shape_account: acme}, expect: acme/open}
  naming the owner opens nothing: {request: {account: acme, shape_account: rival}, expect: miss}
  nor does a pin:
    {request: {account: acme, training_shape: accounts/rival/trainingShapes/private}, expect: miss}
  a malformed account: {request: {account: "ac%"}, error: INVALID_NAME}
