"""Alembic's entry point. `tables.upgrade_schema` supplies the connection and its transaction."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="ledger_revision"
)
context.run_migrations()
