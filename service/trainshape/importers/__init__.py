"""Models and draft shapes, read from the configs of Hugging Face and of trainers."""

from trainshape.importers.importing import Imported, import_configs
from trainshape.importers.inputs import is_config
from trainshape.importers.options import Options

__all__ = ["Imported", "Options", "import_configs", "is_config"]
