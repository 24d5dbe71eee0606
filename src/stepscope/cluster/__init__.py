"""Who this process is within its job."""
