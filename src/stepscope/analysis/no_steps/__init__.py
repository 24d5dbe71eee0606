"""Judges stack samples in which no steps are marked."""
