"""The stage graph, one function per stage, and project creation."""
