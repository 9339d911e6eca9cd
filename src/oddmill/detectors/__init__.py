"""Detectors, one per module. Each maps rows or embeddings to an anomaly score."""
