"""The HTTP server. It imports no torch, Prefect, MLflow or DVC."""
