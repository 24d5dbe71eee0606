"""The config file: its text, its model and the request that it becomes."""
