"""The agent: a process's link to its monitor, and its life from the first model to the exit."""
