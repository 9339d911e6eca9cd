"""The ledger's SQL tables and their migration."""

from pathlib import Path

import sqlalchemy as sa

from oddmill.errors import StateError

SCHEMA_REVISION = "0001"

_metadata = sa.MetaData()

# Only `content` is signed. `at`, `model`, `kind` and `subject` repeat its fields for lookups.
entries = sa.Table(
    "ledger_entries",
    _metadata,
    sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("at", sa.String(32), nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("subject", sa.Text, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Column("digest", sa.String(64), nullable=False),
    sa.Column("signature", sa.String(88), nullable=False),
)
head = sa.Table(
    "ledger_head",
    _metadata,
    sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("content", sa.Text, nullable=False),
)


def get_schema_revision(connection: sa.Connection, schema: str | None) -> str | None:
    """Return the revision of the ledger's tables in `schema`, or None if there are none."""
    if not sa.inspect(connection).has_table("ledger_revision", schema):
        return None
    return connection.scalar(sa.text("SELECT version_num FROM ledger_revision"))


def upgrade_schema(connection: sa.Connection, schema: str | None) -> None:
    """Create or migrate the tables in `schema`. Raises `StateError` if they are newer."""
    from alembic import command, config, util

    if schema and not sa.inspect(connection).has_schema(schema):
        connection.execute(sa.schema.CreateSchema(schema))
    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option(
        "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
    )
    try:
        command.upgrade(alembic_config, SCHEMA_REVISION)
    except util.CommandError as error:
        raise StateError(
            f"the ledger needs a newer oddmill: {error}", code="unsupported_format"
        ) from error
