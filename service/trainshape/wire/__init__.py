"""Conversion between protobuf messages and the values that the product computes with."""

DEFAULT_ADDRESS = "127.0.0.1:50051"
