"""Recording through Kineto, the profiler that lies under `torch.profiler`."""
