"""Accelerators, models and versions become JSON records, beside the columns that SQL needs."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0002"
down_revision = "0001"

JSON = sa.Text().with_variant(JSONB(), "postgresql")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
PAGE = 2000

Row = Mapping[Any, Any]


def stated(row: Row, names: str, prefix: str = "") -> dict[str, Any]:
    return {name: row[prefix + name] for name in names.split() if row[prefix + name]}


def flags(row: Row, names: str) -> dict[str, bool]:
    """SQLite stores them as numbers."""
    return dict.fromkeys(stated(row, names), True)


def accelerator(row: Row) -> dict[str, Any]:
    aliases = json.loads(row["aliases"])
    return stated(row, "accelerator_type vendor memory_gb") | {"aliases": aliases}


def model(row: Row) -> dict[str, Any]:
    return stated(row, "base_model model_type parameter_count num_attention_heads derived_from")


def snapshot(row: Row) -> dict[str, Any]:
    degrees = "tensor_parallelism pipeline_parallelism context_parallelism expert_parallelism"
    return {
        **stated(row, "base_model"),
        **stated(row, "model_type parameter_count", "written_"),
        **stated(row, "trainer_mode accelerator_type node_count accelerator_count"),
        **stated(row, "max_supported_context_length base_model_weight_precision"),
        **stated(row, "trainer_image_tag deployment_shape_version deployment_image_tag"),
        "trainer_sharding_scheme": stated(row, degrees) | flags(row, "sequence_parallelism"),
        "labels": dict(json.loads(row["labels"])),
    }


def version_converter() -> Callable[[Row], dict[str, Any]]:
    """It must get each version's rows together, oldest first."""
    first_evidence: dict[str, dict[str, Any]] = {}

    def version(row: Row) -> dict[str, Any]:
        evidence = stated(row, "kind uri note tokens_per_second_per_accelerator", "evidence_")
        if not first_evidence.get(row["name"]):
            first_evidence.clear()
            first_evidence[row["name"]] = evidence
        first = first_evidence[row["name"]]
        return {
            **stated(row, "name shape account number digest create_revision create_time"),
            "snapshot": without_empty(snapshot(row)),
            **stated(row, "model_type parameter_count state validate_revision revoke_reason"),
            **flags(row, "public latest_validated pruned"),
            "evidence": evidence,
            # Schema 0001 doesn't say whether a file or a person replaced evidence. Assume a
            # person, so that a file which still has the first evidence can't erase the later one.
            "applied_evidence": first if first != evidence else None,
        }

    return version


def without_empty(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value}


def convert(table: str, key: str, record: Callable[[Row], dict[str, Any]], dropped: str) -> None:
    op.add_column(table, sa.Column("record", JSON))
    connection = op.get_bind()
    value = "CAST(:record AS jsonb)" if connection.dialect.name == "postgresql" else ":record"
    keys = f"({key}, until_revision)"
    update = sa.text(f"UPDATE {table} SET record = {value} WHERE {keys} = (:key, :until)")
    page = f"SELECT * FROM {table} WHERE {keys} > (:key, :until) ORDER BY {keys[1:-1]} LIMIT {PAGE}"
    after = {"key": "", "until": 0}
    while rows := connection.execute(sa.text(page), after).mappings().all():
        updates = [
            {
                "key": row[key],
                "until": row["until_revision"],
                "record": json.dumps(
                    without_empty(record(row)), ensure_ascii=False, separators=(",", ":")
                ),
            }
            for row in rows
        ]
        connection.execute(update, updates)
        after = updates[-1]
    with op.batch_alter_table(table) as batch:
        batch.alter_column("record", nullable=False)
        for column in dropped.split():
            batch.drop_column(column)


def upgrade() -> None:
    convert("accelerators", "accelerator_type", accelerator, "vendor memory_gb aliases")
    convert(
        "models", "base_model", model, "model_type parameter_count num_attention_heads derived_from"
    )
    convert(
        "versions",
        "name",
        version_converter(),
        """create_revision revoke_reason pruned written_model_type written_parameter_count
        base_model_weight_precision trainer_image_tag deployment_image_tag pipeline_parallelism
        context_parallelism expert_parallelism sequence_parallelism labels evidence_uri
        evidence_note evidence_tokens_per_second_per_accelerator""",
    )
    for name, kind, default in (("folded_framework", TEXT, ""), ("max_lora_rank", sa.Integer, "0")):
        op.add_column("versions", sa.Column(name, kind, nullable=False, server_default=default))
    stated_rank = sa.text("max_lora_rank > 0")
    op.create_index(
        "versions_by_lora_rank",
        "versions",
        ["max_lora_rank"],
        sqlite_where=stated_rank,
        postgresql_where=stated_rank,
    )
