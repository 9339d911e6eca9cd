"""The stored model format, and the scoring code that all modalities share."""
