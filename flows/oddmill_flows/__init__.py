"""The Prefect flows, and the embedded server that records them."""
