"""Batch scoring of tables, images and clips."""
