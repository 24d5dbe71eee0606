"""Matches collectives across ranks, and finds who waits for whom."""
