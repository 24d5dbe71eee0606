"""What a job of the tests can make the device do, and the truth about it."""

import ctypes

# A kernel has failed, and the device's memory has.
AICORE_EXCEPTION, DEVICE_MEM_ERROR = 507015, 507053
ALWAYS = -1

_native = ctypes.CDLL("libascendcl.so")
_native.fake_busy_ns.restype = ctypes.c_int64
_native.fake_set_kernel_ns.argtypes = _native.fake_set_memory.argtypes = [ctypes.c_int64]

busy_ns, set_kernel_ns = _native.fake_busy_ns, _native.fake_set_kernel_ns
set_memory, hold = _native.fake_set_memory, _native.fake_hold


def count(call):
    return _native.fake_count(call.encode())


def fail(call, code=AICORE_EXCEPTION, times=1):
    """`call` is a function of CANN's, or "aclnn" for the launch of any kernel."""
    _native.fake_fail(call.encode(), code, times)
