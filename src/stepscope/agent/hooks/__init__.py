"""The hooks that count a job's steps."""
