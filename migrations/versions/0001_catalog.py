"""The catalog with its history, its events, and demand."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
IS_OPEN = "until_revision = 9223372036854775807"


def columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, autoincrement=False) for name in names.split()]


def partial_index(name: str, table: str, keys: str, where: str, *, unique: bool = False) -> None:
    clause = sa.text(where)
    op.create_index(
        name, table, keys.split(), unique=unique, sqlite_where=clause, postgresql_where=clause
    )


def upgrade() -> None:
    op.create_table(
        "head",
        *columns(ROW_ID, "id"),
        *columns(sa.BigInteger, "revision time"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "accelerators",
        *columns(TEXT, "accelerator_type vendor"),
        *columns(sa.Integer, "memory_gb"),
        *columns(TEXT, "aliases"),
        *columns(sa.BigInteger, "since_revision until_revision"),
        sa.PrimaryKeyConstraint("accelerator_type", "until_revision"),
    )
    op.create_table(
        "models",
        *columns(TEXT, "base_model model_type"),
        *columns(sa.BigInteger, "parameter_count"),
        *columns(sa.Integer, "num_attention_heads"),
        *columns(TEXT, "derived_from"),
        *columns(sa.BigInteger, "since_revision until_revision"),
        sa.PrimaryKeyConstraint("base_model", "until_revision"),
    )
    op.create_table(
        "versions",
        *columns(TEXT, "name shape account"),
        *columns(sa.Integer, "number"),
        *columns(TEXT, "digest"),
        *columns(sa.BigInteger, "create_revision create_time"),
        *columns(TEXT, "model_type"),
        *columns(sa.BigInteger, "parameter_count"),
        *columns(sa.Boolean, "public latest_validated"),
        *columns(sa.BigInteger, "validate_revision"),
        *columns(TEXT, "revoke_reason"),
        *columns(sa.Boolean, "pruned"),
        *columns(TEXT, "state base_model written_model_type"),
        *columns(sa.BigInteger, "written_parameter_count"),
        *columns(TEXT, "trainer_mode accelerator_type"),
        *columns(sa.Integer, "node_count accelerator_count max_supported_context_length"),
        *columns(TEXT, "base_model_weight_precision trainer_image_tag"),
        *columns(TEXT, "deployment_shape_version deployment_image_tag"),
        *columns(sa.Integer, "tensor_parallelism pipeline_parallelism"),
        *columns(sa.Integer, "context_parallelism expert_parallelism"),
        *columns(sa.Boolean, "sequence_parallelism"),
        *columns(TEXT, "labels evidence_kind evidence_uri evidence_note"),
        *columns(sa.Double, "evidence_tokens_per_second_per_accelerator"),
        *columns(TEXT, "folded_precision"),
        *columns(sa.BigInteger, "since_revision until_revision"),
        sa.PrimaryKeyConstraint("name", "until_revision"),
    )
    op.create_index("versions_by_model", "versions", ["base_model", "trainer_mode"])
    op.create_index("versions_by_family", "versions", ["model_type", "parameter_count"])
    op.create_index("versions_by_context", "versions", ["max_supported_context_length"])
    op.create_index("versions_by_age", "versions", ["create_time", "name"])
    partial_index("one_version_a_digest", "versions", "shape digest", IS_OPEN, unique=True)
    latest = f"{IS_OPEN} AND latest_validated"
    partial_index("one_latest_a_shape", "versions", "shape", latest, unique=True)
    op.create_table(
        "events",
        *columns(sa.BigInteger, "revision"),
        *columns(sa.Integer, "position"),
        *columns(sa.BigInteger, "time"),
        *columns(TEXT, "actor action name"),
        sa.PrimaryKeyConstraint("revision", "position"),
    )
    op.create_table(
        "demand",
        *columns(ROW_ID, "id"),
        *columns(TEXT, "job base_model stated_parent stated_model_type"),
        *columns(sa.Boolean, "allow_compatible"),
        *columns(sa.BigInteger, "calls last_time"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("demand_by_model", "demand", ["base_model", "allow_compatible"])
    op.create_index("demand_by_calls", "demand", ["calls", "last_time", "id"])
    partial_index("demand_by_parent", "demand", "stated_parent", "stated_parent <> ''")
    partial_index("demand_by_type", "demand", "stated_model_type", "stated_model_type <> ''")
