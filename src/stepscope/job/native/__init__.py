"""Calls into libtorch, Python's insides and the C library, through ctypes."""
