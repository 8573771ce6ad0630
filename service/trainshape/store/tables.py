"""The tables. A change here needs a migration; a test compares the two.

Accelerators, models and versions keep their history. A row holds from `since_revision` up to, but
not including, `until_revision`, and a write closes the old row and adds a new one. What a revision
shows therefore never changes: reads need no transaction, may be cached by revision, and can ask
about the past. Times are microseconds since the epoch.
"""

from typing import Any

import sqlalchemy as sa

OPEN = 2**63 - 1
"""The `until_revision` of a row that still holds."""

# A partial index is used only by queries that have its condition as a literal.
IS_OPEN = f"until_revision = {OPEN}"

# Text sorts by code point on both databases, as it does in Python.
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
# In SQLite, only an INTEGER key is the row's own id. It holds 64 bits.
_ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData()


def _columns(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, autoincrement=False) for name in names]


def _history() -> list[sa.Column[Any]]:
    return _columns(sa.BigInteger, "since_revision", "until_revision")


def _partial(name: str, *columns: str, where: str, unique: bool = False) -> sa.Index:
    clause = sa.text(where)
    return sa.Index(name, *columns, unique=unique, sqlite_where=clause, postgresql_where=clause)


# One row. A write locks it first, so writers queue and revisions have no gaps.
head = sa.Table(
    "head",
    metadata,
    *_columns(_ROW_ID, "id"),
    *_columns(sa.BigInteger, "revision", "time"),
    sa.PrimaryKeyConstraint("id"),
)

accelerators = sa.Table(
    "accelerators",
    metadata,
    *_columns(_TEXT, "accelerator_type", "vendor"),
    *_columns(sa.Integer, "memory_gb"),
    *_columns(_TEXT, "aliases"),  # a JSON list
    *_history(),
    sa.PrimaryKeyConstraint("accelerator_type", "until_revision"),
)

models = sa.Table(
    "models",
    metadata,
    *_columns(_TEXT, "base_model", "model_type"),
    *_columns(sa.BigInteger, "parameter_count"),
    *_columns(sa.Integer, "num_attention_heads"),
    *_columns(_TEXT, "derived_from"),
    *_history(),
    sa.PrimaryKeyConstraint("base_model", "until_revision"),
)

# The columns are in the order of `Version`'s fields, which `rows.py` relies on.
versions = sa.Table(
    "versions",
    metadata,
    *_columns(_TEXT, "name", "shape", "account"),
    *_columns(sa.Integer, "number"),
    *_columns(_TEXT, "digest"),
    *_columns(sa.BigInteger, "create_revision", "create_time"),
    *_columns(_TEXT, "model_type"),
    *_columns(sa.BigInteger, "parameter_count"),
    *_columns(sa.Boolean, "public", "latest_validated"),
    *_columns(sa.BigInteger, "validate_revision"),
    *_columns(_TEXT, "revoke_reason"),
    *_columns(sa.Boolean, "pruned"),
    *_columns(_TEXT, "state"),
    # The snapshot, as it was written.
    *_columns(_TEXT, "base_model", "written_model_type"),
    *_columns(sa.BigInteger, "written_parameter_count"),
    *_columns(_TEXT, "trainer_mode", "accelerator_type"),
    *_columns(sa.Integer, "node_count", "accelerator_count", "max_supported_context_length"),
    *_columns(_TEXT, "base_model_weight_precision", "trainer_image_tag"),
    *_columns(_TEXT, "deployment_shape_version", "deployment_image_tag"),
    *_columns(sa.Integer, "tensor_parallelism", "pipeline_parallelism"),
    *_columns(sa.Integer, "context_parallelism", "expert_parallelism"),
    *_columns(sa.Boolean, "sequence_parallelism"),
    *_columns(_TEXT, "labels"),  # a JSON list of pairs
    # The evidence; its kind is empty where there is none.
    *_columns(_TEXT, "evidence_kind", "evidence_uri", "evidence_note"),
    *_columns(sa.Double, "evidence_tokens_per_second_per_accelerator"),
    # Case-folded in Python: the two databases fold differently.
    *_columns(_TEXT, "folded_precision"),
    *_history(),
    sa.PrimaryKeyConstraint("name", "until_revision"),
    sa.Index("versions_by_model", "base_model", "trainer_mode"),
    sa.Index("versions_by_family", "model_type", "parameter_count"),
    sa.Index("versions_by_context", "max_supported_context_length"),
    sa.Index("versions_by_age", "create_time", "name"),
    _partial("one_version_a_digest", "shape", "digest", where=IS_OPEN, unique=True),
    _partial("one_latest_a_shape", "shape", where=f"{IS_OPEN} AND latest_validated", unique=True),
)

events = sa.Table(
    "events",
    metadata,
    *_columns(sa.BigInteger, "revision"),
    *_columns(sa.Integer, "position"),
    *_columns(sa.BigInteger, "time"),
    *_columns(_TEXT, "actor", "action", "name"),
    sa.PrimaryKeyConstraint("revision", "position"),
)

demand = sa.Table(
    "demand",
    metadata,
    *_columns(_ROW_ID, "id"),  # a hash of `job`
    *_columns(_TEXT, "job", "base_model"),
    # With these, a dry run finds the jobs that a change can touch without reading the others.
    *_columns(_TEXT, "stated_parent", "stated_model_type"),
    *_columns(sa.Boolean, "allow_compatible"),
    *_columns(sa.BigInteger, "calls", "last_time"),
    sa.PrimaryKeyConstraint("id"),
    sa.Index("demand_by_model", "base_model", "allow_compatible"),
    _partial("demand_by_parent", "stated_parent", where="stated_parent <> ''"),
    _partial("demand_by_type", "stated_model_type", where="stated_model_type <> ''"),
    sa.Index("demand_by_calls", "calls", "last_time", "id"),
)
