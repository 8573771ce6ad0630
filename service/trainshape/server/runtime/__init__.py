"""The socket, the worker processes, and the processes that make large plans."""
