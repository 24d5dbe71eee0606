"""All that depends on the kind of device or on torch's profilers."""
