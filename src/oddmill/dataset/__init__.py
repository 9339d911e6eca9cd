"""Reads a source, stores its rows in immutable partitions, and assigns them to splits."""
