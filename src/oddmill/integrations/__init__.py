"""Adapters for external systems: DVC, MLflow, PostgreSQL, object storage and locks."""
