"""Self-supervised encoders, one per module, and the training loop that all networks share."""
