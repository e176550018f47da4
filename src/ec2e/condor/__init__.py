"""HTCondor: its configuration, its schedd, and the formats of its ads, logs and mail."""
