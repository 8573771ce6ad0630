"""The gRPC server. Each folder is one of its jobs: `app.py` joins them, and `main.py` runs it."""
