"""For auditors: status, lineage, verification, reproduction and export."""
