"""MLflow tracking, the model registry and the portable pyfunc model."""
