"""The submit host's directories, as a job on an instance sees them. docs/shared-paths.md has the rules.

`instance/` is a FUSE file system. It asks for what the job touches, keeps what the job writes, and puts the
changes in S3. `home/` answers and applies them on the submit host, as the job's owner.
"""
