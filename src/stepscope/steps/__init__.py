"""The step count, which optimizer it follows, and how long steps take."""
