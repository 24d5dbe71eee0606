"""The job's side of the always-on watch: what only the process itself can measure."""
