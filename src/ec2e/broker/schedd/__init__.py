"""What the broker tells HTCondor: requests to the schedd, attributes for ads, and events for logs."""
