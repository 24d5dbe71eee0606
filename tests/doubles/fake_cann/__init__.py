"""A stand-in for CANN's C libraries, on which the real torch_npu runs with no NPU."""
