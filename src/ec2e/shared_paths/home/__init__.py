"""The submit host's side: `server` answers questions, and `delivery` applies changes."""
