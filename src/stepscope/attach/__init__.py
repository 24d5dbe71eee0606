"""Looks at a job that was not armed, or arms it."""
