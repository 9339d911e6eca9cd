"""Encoders and detectors for windows of a time series."""
