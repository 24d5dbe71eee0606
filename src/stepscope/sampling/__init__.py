"""Samples Python stacks, in the job and in its DataLoader workers."""
