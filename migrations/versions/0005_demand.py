"""Demand is bounded for each account, a row may cover a range of lengths, and losses are noted."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
PAGE = 2000


def upgrade() -> None:
    for index in ("model", "parent", "type"):
        op.drop_index(f"demand_by_{index}")
    op.add_column("demand", sa.Column("account", TEXT, nullable=False, server_default=""))
    for name in ("min_seq_len", "max_seq_len"):
        op.add_column("demand", sa.Column(name, sa.Integer, nullable=False, server_default="0"))
    fill_columns()
    op.create_index("demand_by_model", "demand", ["base_model", "account"])
    op.create_index("demand_by_account", "demand", ["account"])
    partial_index("demand_by_parent", "stated_parent account", "stated_parent <> ''")
    partial_index("demand_by_type", "stated_model_type account", "stated_model_type <> ''")
    partial_index("compatible_demand", "base_model", "allow_compatible")
    op.create_table(
        "demand_gaps",
        sa.Column("account", TEXT, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("last_time", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("account"),
    )


def partial_index(name: str, keys: str, where: str) -> None:
    clause = sa.text(where)
    op.create_index(name, "demand", keys.split(), sqlite_where=clause, postgresql_where=clause)


def fill_columns() -> None:
    """The length leaves the job's text, so that jobs which differ only in it have one text."""
    connection = op.get_bind()
    page = sa.text(f"SELECT id, job FROM demand WHERE id >= :first ORDER BY id LIMIT {PAGE}")
    update = sa.text(
        "UPDATE demand SET job = :job, account = :account, min_seq_len = :length,"
        " max_seq_len = :length WHERE id = :id"
    )
    first = -(2**63)
    while first < 2**63 and (rows := connection.execute(page, {"first": first}).all()):
        updates = []
        for key, text in rows:
            job = json.loads(text)
            length, account = job.pop("max_seq_len", 0), job.get("account", "")
            rest = json.dumps(job, ensure_ascii=False, separators=(",", ":"))
            updates.append({"id": key, "job": rest, "account": account, "length": length})
        connection.execute(update, updates)
        first = rows[-1].id + 1
