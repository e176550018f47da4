"""The broker: claims routed jobs, runs the fleet, and does the shadow's work. Start at core.py."""
