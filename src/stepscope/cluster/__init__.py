"""Who this process is within its job, and how the ranks agree."""
