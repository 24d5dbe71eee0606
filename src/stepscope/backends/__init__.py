"""The profilers that we drive, behind one small protocol."""
