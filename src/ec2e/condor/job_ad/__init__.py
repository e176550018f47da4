"""What a job's ad means on EC2: whether it can run, what it needs, and what its policy says."""
