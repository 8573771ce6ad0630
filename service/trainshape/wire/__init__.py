"""Conversion between protobuf messages and the values that the product computes with."""
