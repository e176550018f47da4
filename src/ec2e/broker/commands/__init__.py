"""The command socket, and the broker's answers to the `ec2e` command."""
