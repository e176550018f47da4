"""HTCondor's file-transfer rules, and the helper that applies them as a user."""
