"""Catalog files in and out: YAML, JSON, CSV and saved Fireworks listings."""

from trainshape.manifest.starter import starter_catalog

__all__ = ["starter_catalog"]
