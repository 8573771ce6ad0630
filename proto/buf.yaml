version: v2
lint:
  use: [STANDARD, COMMENTS]
  except:
    # Enum values are spelled as in catalog files and filters: LORA_TRAINER, not
    # TRAINER_MODE_LORA_TRAINER.
    - ENUM_VALUE_PREFIX
    # Get returns the resource, and a selection's messages are reused by batches and launches.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use: [FILE]
