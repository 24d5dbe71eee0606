"""Tells someone about a job's incidents, once each."""
