"""Watches a job's processes that have no agent, from outside."""
