"""What a window records beside the trace."""
