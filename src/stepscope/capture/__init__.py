"""One window, from the decision to open it until its files are in the capture folder."""
