"""Who waits for whom across ranks, why, and what it costs."""
