"""The `trainshape` command."""
