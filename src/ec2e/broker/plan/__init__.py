"""Placement, fairness and money. No I/O and no clock."""
