"""The gRPC server: it checks callers, converts messages, and delegates."""
