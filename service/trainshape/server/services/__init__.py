"""The servicers. They convert messages and delegate to operations."""
