"""The cloud: routes, launches, instances, the attempts on them, and their bill."""
