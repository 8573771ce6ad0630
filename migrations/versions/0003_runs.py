"""The runs that callers report."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0003"
down_revision = "0002"

JSON = sa.Text().with_variant(JSONB(), "postgresql")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "runs",
        *(sa.Column(name, TEXT, nullable=False) for name in ("id", "shape", "version", "account")),
        sa.Column("create_time", sa.BigInteger, nullable=False),
        sa.Column("proven_length", sa.Integer, nullable=False),
        sa.Column("changed_catalog", sa.Boolean, nullable=False),
        sa.Column("record", JSON, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("runs_by_shape", "runs", ["shape", "create_time"], unique=True)
    op.create_index("runs_by_version", "runs", ["version", "create_time"])
    op.create_index(
        "runs_by_account", "runs", ["version", "account", "proven_length", "create_time"]
    )
