"""The daemon on each instance: it takes jobs from its inbox, runs them under a startd, and powers off."""
