"""Opens a checkpoint's files, and settles which rank each is of."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainshape.checkpoints import folders, names
from trainshape.checkpoints.stored import Axes, RankFile
from trainshape.domain.errors import InvalidArgument, Reason, invalid_file, quote


class Member(NamedTuple):
    file: RankFile
    rank: int
    axes: Axes
    """Empty where no mesh is known."""

    @property
    def stage(self) -> int:
        return self.axes.get("pp", (0, 1))[0]


def read_members(paths: Sequence[Path], mesh: Sequence[Axes] | None) -> list[Member]:
    """In rank order. What a file says of its rank counts first, then its name, then its place."""
    names.check_one_checkpoint(paths, mesh)
    files = [folders.read_file(path) for path in paths]
    for file in files:
        if not file.tensors and file.axes is None:  # `reshard` may leave a stage empty.
            raise invalid_file(file.path, "it holds no tensors")
        is_unlike = (file.rank is None) != (files[0].rank is None)
        if is_unlike or file.checkpoint_id != files[0].checkpoint_id:
            raise _foreign(files[0], file, "they were not written together")
    if folders.are_parts(paths) and len(mesh or [{}]) == 1:
        names.ranks_by_name(paths, None)
        return [Member(_joined(files), 0, mesh[0] if mesh else {})]
    if len(files) < (count := len(files[0].peers)) and files[0].rank is None:
        # torch 2.10 saves a rank's place in the mesh, but not the rank.
        message = f"{paths[0]} is one of {count:,} files, but only {len(files):,} are given"
        raise InvalidArgument(Reason.MISSING_RANK, message)
    stated = [file.rank for file in files if file.rank is not None]
    ranks = _checked(files, stated, mesh) if stated else names.ranks_by_name(paths, mesh)
    members = [
        Member(file, rank, mesh[rank] if mesh else file.axes or {})
        for file, rank in zip(files, ranks, strict=True)
    ]
    _check_alike(members)
    return sorted(members, key=lambda member: member.rank)


def _joined(parts: Sequence[RankFile]) -> RankFile:
    whole = RankFile(parts[0].path)
    for part in parts:
        if twice := whole.tensors.keys() & part.tensors.keys():
            problem = f"{quote(min(twice))} is in another file too. For shards, give the mesh"
            raise invalid_file(part.path, problem)
        whole.tensors |= part.tensors
        whole.left_out += part.left_out
        whole.regrouped |= part.regrouped
    return whole


def _checked(files: Sequence[RankFile], ranks: list[int], mesh: Sequence[Axes] | None) -> list[int]:
    expected = set(range(len(mesh or files))).union(*{file.peers for file in files})
    names.check_ranks([file.path for file in files], ranks, expected)
    if mesh and len(files) > len(mesh):
        message = f"The mesh has {len(mesh):,} ranks, but {len(files):,} files are given"
        raise InvalidArgument(Reason.INVALID_FILE, message)
    for file, rank in zip(files, ranks, strict=True):
        if mesh and file.axes is not None and _shown(file.axes) != _shown(mesh[rank]):
            problem = f"it is of {_shown(file.axes)}, where the mesh has {_shown(mesh[rank])}"
            raise invalid_file(file.path, problem)
    return ranks


def _shown(axes: Axes) -> str:
    places = (f"{name} {at} of {size}" for name, (at, size) in sorted(axes.items()) if size > 1)
    return ", ".join(places) or "one rank"


def _check_alike(members: Sequence[Member]) -> None:
    """Files that state their rank are known to belong together, and may be of any stage."""
    firsts: dict[int, RankFile] = {}
    for member in members:
        first = firsts.setdefault(member.stage, member.file)
        if member.file.rank is None and first.tensors.keys().isdisjoint(member.file.tensors):
            cause = "they share no tensor. If they are pipeline stages, give a mesh with pp"
            raise _foreign(first, member.file, cause)


def _foreign(first: RankFile, other: RankFile, cause: str) -> InvalidArgument:
    message = f"{first.path} and {other.path} are not of one checkpoint: {cause}"
    return InvalidArgument(Reason.INVALID_FILE, message)
