"""What every RPC declares, and what happens around each call."""
