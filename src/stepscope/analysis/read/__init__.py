"""Readers: from files of any origin to the types of `model`."""
