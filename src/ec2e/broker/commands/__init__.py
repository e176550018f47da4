"""The command socket, and the answers to `ec2e status`, `why`, `cost`, `logs`, `tail` and `drain`."""
