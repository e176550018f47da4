"""What the broker tells admins unasked: alarms by mail, metrics, and its ad in the collector."""
