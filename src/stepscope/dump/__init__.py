"""Ascend operator dumps to .npy, with NumPy alone."""
