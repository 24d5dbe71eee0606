"""Measures one rank's trace, for its digest."""
