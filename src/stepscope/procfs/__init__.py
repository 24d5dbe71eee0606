"""What Linux tells of processes. It is written by hand where the job itself needs it."""
