"""A version: one snapshot of a shape, and where it stands at some revision."""

from enum import StrEnum
from typing import NamedTuple

from trainshape.domain.snapshots import Evidence, Snapshot


class State(StrEnum):
    DRAFT = "DRAFT"
    VALIDATED = "VALIDATED"
    REVOKED = "REVOKED"


class Version(NamedTuple):
    name: str
    shape: str
    account: str
    number: int
    digest: str
    create_revision: int
    create_time: int
    """Microseconds since the epoch, as every time in the domain is."""
    model_type: str
    """The snapshot's, or else the registered model's: correcting a model corrects its shapes."""
    parameter_count: int
    """As `model_type`."""
    public: bool
    latest_validated: bool
    validate_revision: int
    """When it was last validated, or 0. Orders the versions that a revocation falls back on."""
    revoke_reason: str
    pruned: bool
    """Revoked by an apply's `prune`, which a later apply may undo."""
    state: State
    snapshot: Snapshot
    """As it was written, which is what the digest covers."""
    evidence: Evidence | None
