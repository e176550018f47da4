"""A job's way from waiting to its end: when it is claimed, placed, retried, held and given back."""
