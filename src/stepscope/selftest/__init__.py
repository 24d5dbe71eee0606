"""Proves stepscope on this machine's own device."""
