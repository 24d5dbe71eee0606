"""The hooks that notice a job's start-up and its steps."""
