"""Reading and writing files, tables and URLs."""
