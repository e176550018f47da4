"""Every call to AWS. boto3's dictionaries and exceptions stop here."""
