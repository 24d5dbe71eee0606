"""What any part may use. It knows nothing of profiling, and the job loads most of it."""
