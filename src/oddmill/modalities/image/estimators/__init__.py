"""Encoders and patch detectors for images."""
