"""The `ec2e` command."""
