"""Validated training shapes: a catalog, selection, and launch, batch and unshard plans."""
