"""Proves the product on this machine's own device, with small jobs that know nothing of it."""
