"""Jobs' files in S3: transfers in both directions, and deleting what is no longer needed."""
