"""The profiler's switches, under the names that torch and torch_npu both use."""

# In the order in which torch's ProfilerConfig takes them.
SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
