"""Figures, worked out from the model."""
