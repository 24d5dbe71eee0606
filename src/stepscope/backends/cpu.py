"""A job that has initialised no accelerator."""

from stepscope.backends.kineto.backend import KinetoBackend


class CpuBackend(KinetoBackend):
    device = "CPU"
