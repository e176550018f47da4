"""The instance's side. `side` is what the agent uses, and `view` is the file system's logic."""
