"""A window that looks at a job's values."""
