"""The vocabulary of the product, and its rules. No I/O, clock, SQL or gRPC."""
