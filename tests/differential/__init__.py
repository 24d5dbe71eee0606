"""Composes jobs from real features, and checks that each ends the same, armed or not."""
