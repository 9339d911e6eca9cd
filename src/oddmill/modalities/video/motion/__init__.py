"""Motion features that summarize a clip as one table row."""
