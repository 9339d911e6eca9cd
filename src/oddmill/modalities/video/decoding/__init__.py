"""Decoding of clips into frames and windows."""
