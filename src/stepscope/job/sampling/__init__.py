"""Stack samples and heap scans that a process takes of itself."""
