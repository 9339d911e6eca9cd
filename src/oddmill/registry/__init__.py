"""The model registry: versions, the ledger, the gate, promotion and retention."""
