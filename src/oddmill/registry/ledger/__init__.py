"""The signed, hash-chained ledger of production decisions."""
