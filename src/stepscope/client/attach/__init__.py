"""`stepscope attach`: a job that nobody armed, from outside."""
