"""Indexes with which no call reads other accounts' versions, or all the models."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.drop_index("versions_by_model")
    op.drop_index("versions_by_family")
    op.add_column("versions", sa.Column("audience", TEXT, nullable=False, server_default=""))
    op.execute("UPDATE versions SET audience = account WHERE NOT public")
    op.create_index("versions_by_model", "versions", ["base_model", "audience", "trainer_mode"])
    op.create_index("versions_by_family", "versions", ["model_type", "audience", "parameter_count"])
    op.create_index("versions_by_revision", "versions", ["since_revision"])

    for name in ("derived_from", "account"):
        op.add_column("models", sa.Column(name, TEXT, nullable=False, server_default=""))
    _copy_from_models_records()
    op.create_index("models_by_parent", "models", ["derived_from", "account"])
    op.create_index("models_by_owner", "models", ["account", "base_model"])
    op.create_index("models_by_revision", "models", ["since_revision"])


def _copy_from_models_records() -> None:
    """In Python, because SQLite may be built without its JSON functions."""
    connection = op.get_bind()
    stored = sa.text("SELECT base_model, until_revision, CAST(record AS text) FROM models")
    rows = [
        {"derived_from": "", "account": ""} | json.loads(record) | {"name": name, "until": until}
        for name, until, record in connection.execute(stored)
    ]
    if rows := [row for row in rows if row["derived_from"] or row["account"]]:
        update = sa.text(
            "UPDATE models SET derived_from = :derived_from, account = :account"
            " WHERE base_model = :name AND until_revision = :until"
        )
        connection.execute(update, rows)
