"""Domain values to and from rows. By position, because every cold selection pays for it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import orjson

from trainshape.domain.accelerators import Accelerator
from trainshape.domain.snapshots import (
    Evidence,
    EvidenceKind,
    ShardingScheme,
    Snapshot,
    TrainerMode,
)
from trainshape.domain.versions import State, Version
from trainshape.store import tables

Row: TypeAlias = Sequence[Any]

VERSION_COLUMNS = list(tables.versions.columns)[:-3]
"""What `read_version` takes: all but the folded precision and the history."""

_STATES = {state.value: state for state in State}
_MODES = {mode.value: mode for mode in TrainerMode}
_KINDS = {kind.value: kind for kind in EvidenceKind}


def version_row(version: Version) -> Row:
    snapshot, evidence = version.snapshot, version.evidence
    return (
        *version[:14],
        str(version.state),
        *snapshot[:3],
        str(snapshot.trainer_mode),
        *snapshot[4:12],
        *snapshot.trainer_sharding_scheme,
        orjson.dumps(snapshot.labels).decode(),
        *((str(evidence.kind), *evidence[1:]) if evidence else ("", "", "", 0.0)),
        snapshot.base_model_weight_precision.casefold(),
    )


def read_version(row: Row) -> Version:
    scheme = ShardingScheme._make((*row[27:31], bool(row[31])))
    labels = tuple(map(tuple, orjson.loads(row[32])))
    snapshot = Snapshot._make((*row[15:18], _MODES[row[18]], *row[19:27], scheme, labels))
    evidence = Evidence(_KINDS[row[33]], *row[34:37]) if row[33] else None
    # SQLite gives flags as numbers.
    standing = (bool(row[9]), bool(row[10]), row[11], row[12], bool(row[13]), _STATES[row[14]])
    return Version._make((*row[:9], *standing, snapshot, evidence))


def accelerator_row(accelerator: Accelerator) -> Row:
    return (*accelerator[:-1], orjson.dumps(accelerator.aliases).decode())


def read_accelerator(row: Row) -> Accelerator:
    return Accelerator._make((*row[:3], tuple(orjson.loads(row[3]))))
