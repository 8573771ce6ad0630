"""Finds a checkpoint's files in a folder, and opens each by its format."""

import re
from collections.abc import Sequence
from pathlib import Path

from trainshape.checkpoints.names import by_number
from trainshape.checkpoints.safetensors_files import read_safetensors
from trainshape.checkpoints.stored import RankFile
from trainshape.checkpoints.torch_files import read_torch
from trainshape.domain.errors import InvalidArgument, invalid_file

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
# The first that matches wins. verl keeps its optimizer's files beside the model's.
_PATTERNS = (
    "model_world_size_*_rank_*.pt",
    "mp_rank_*/model_optim_rng.pt",
    "model-*-of-*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.pt",
    "*.pth",
)
_PART = re.compile(r"(pytorch_)?model-\d+-of-\d+\.\w+")


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The paths, with a folder's files in its place."""
    files = []
    for path in paths:
        if path.suffix == ".distcp" or path.name == ".metadata":
            raise _left_to_torch(path.parent)
        files += _files_in(path) if path.is_dir() else [path]
    return files


def read_file(path: Path) -> RankFile:
    if path.suffix.lower() == ".safetensors":
        return read_safetensors(path)
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return read_torch(path)
    raise invalid_file(path, "the name must end in .safetensors, .pt, .pth or .bin")


def are_parts(paths: Sequence[Path]) -> bool:
    """Whether these are Hugging Face's numbered files, which hold whole tensors."""
    return all(_PART.fullmatch(path.name) for path in paths)


def _files_in(folder: Path) -> list[Path]:
    for pattern in _PATTERNS:
        if found := [path for path in folder.glob(pattern) if not path.name.startswith(".")]:
            return sorted(found, key=by_number)
    if any(folder.glob("*.distcp")):
        raise _left_to_torch(folder)
    raise invalid_file(folder, "it holds no .safetensors or .pt files")


def _left_to_torch(folder: Path) -> InvalidArgument:
    return invalid_file(
        folder,
        "this is a torch.distributed.checkpoint folder, which torch reshards as it loads. To make "
        "one file of it: python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER "
        "model.pt",
    )
