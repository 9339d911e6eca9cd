"""Encoders and detectors for video."""
