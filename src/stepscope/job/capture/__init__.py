"""A window: when it opens and closes, what it collects, and how it is saved."""
