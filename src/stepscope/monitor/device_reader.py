"""The program that asks the drivers. For each device named on a line, it prints a JSON reading."""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from stepscope.errors import StepscopeError, describe
from stepscope.util.libc import die_with_parent

_PLACES = (
    "libdcmi.so",
    "/usr/local/dcmi/libdcmi.so",
    "/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
)
_CURRENT_CLOCK, _RATED_CLOCK, _HBM, _WHOLE_NPU = 7, 9, 2, 13
_IN_VERSION_2 = {"errorcode_v2": "error_code_list", "resource_info": "proc_mem_info"}
_MOST_CODES, _MOST_PROCESSES = 128, 256


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_int), ("bytes", ctypes.c_ulong))


def _load() -> ctypes.CDLL:
    for place in _PLACES:
        with suppress(OSError):
            return ctypes.CDLL(place)
    raise StepscopeError("libdcmi.so is not found")


class Npu:
    """Ascend's management library, as `dcmi_interface_api.h` declares it. Only a helper loads it.

    Each reading is None where the call fails, or the library lacks it.
    """

    def __init__(self, logical_id: int) -> None:
        self._library, card, chip = _load(), ctypes.c_int(), ctypes.c_int()
        # The newest chips answer only a second set of calls, which takes the logical id itself.
        start, health = getattr(self._library, "dcmiv2_init", None), ctypes.c_uint()
        self._version, self._address = "dcmiv2", [logical_id]
        self.name = f"NPU {logical_id}"
        if start is not None and start() == 0 and self._call("health", ctypes.byref(health)):
            return
        find = self._library.dcmi_get_card_id_device_id_from_logicid
        if code := self._library.dcmi_init() or find(*map(ctypes.byref, (card, chip)), logical_id):
            raise StepscopeError(f"DCMI answers with the error {code}")
        self._version, self._address = "dcmi", [card.value, chip.value]
        self.name = f"NPU {card.value}, chip {chip.value}" if chip.value else f"NPU {card.value}"

    def alarm(self) -> int | None:
        return self._number("health")

    def utilisation(self) -> int | None:
        return self._number("utilization_rate", _WHOLE_NPU)

    def clock_mhz(self, *, rated: bool = False) -> int | None:
        return self._number("frequency", _RATED_CLOCK if rated else _CURRENT_CLOCK)

    def celsius(self) -> int | None:
        return self._number("temperature")

    def watts(self) -> int | None:
        tenths = self._number("power_info")
        return tenths and tenths // 10

    def memory_errors(self) -> int | None:
        """Reads the third word of `dcmi_ecc_info`, whose length differs between releases."""
        words = (ctypes.c_uint * 32)()
        return words[2] if self._call("ecc_info", _HBM, words) else None

    def error_codes(self) -> list[int]:
        count, codes = ctypes.c_int(), (ctypes.c_uint * _MOST_CODES)()
        self._call("errorcode_v2", ctypes.byref(count), codes, _MOST_CODES)
        return codes[: count.value]

    def pids(self) -> list[int] | None:
        count, found = ctypes.c_int(), (_Process * _MOST_PROCESSES)()
        is_known = self._call("resource_info", found, ctypes.byref(count))
        return [process.pid for process in found[: count.value]] if is_known else None

    def _number(self, name: str, *arguments: int) -> int | None:
        value = ctypes.c_int()
        return value.value if self._call(name, *arguments, ctypes.byref(value)) else None

    def _call(self, name: str, *arguments: Any) -> bool:
        name = _IN_VERSION_2.get(name, name) if self._version == "dcmiv2" else name
        function = getattr(self._library, f"{self._version}_get_device_{name}", None)
        return function is not None and function(*self._address, *arguments) == 0


@cache
def _gpu(uuid: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid.encode())


def _of_a_gpu(uuid: str) -> dict[str, Any]:
    import pynvml as nvml

    gpu = _gpu(uuid)

    def ask(call: Callable[..., Any] | None, *arguments: int) -> Any:
        """Gives None for what this card, or this release of the library, does not offer."""
        try:
            return call and call(gpu, *arguments)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    def ask_by_any(names: tuple[str, ...], *arguments: int) -> Any:
        # A newer name replaces an older one, in the library and in the driver.
        answers = (ask(getattr(nvml, f"nvmlDeviceGet{name}", None), *arguments) for name in names)
        return next((answer for answer in answers if answer is not None), None)

    rates = ask(nvml.nvmlDeviceGetUtilizationRates)
    power, limit = ask(nvml.nvmlDeviceGetPowerUsage), ask(nvml.nvmlDeviceGetEnforcedPowerLimit)
    processes = ask(nvml.nvmlDeviceGetComputeRunningProcesses)
    return {
        # A container numbers its cards from 0, so only the UUID tells which one it is.
        "name": f"GPU {nvml.nvmlDeviceGetIndex(gpu)} ({uuid.rsplit('-', 4)[0]})",
        "clock_mhz": ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        "most_mhz": ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),
        "reasons": ask_by_any(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")),
        "celsius": ask_by_any(("TemperatureV", "Temperature"), nvml.NVML_TEMPERATURE_GPU),
        "utilisation": None if rates is None else rates.gpu,
        "watts": power and power // 1000,
        "most_watts": limit and limit // 1000,
        "memory_errors": ask(
            nvml.nvmlDeviceGetTotalEccErrors,
            nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            nvml.NVML_VOLATILE_ECC,
        ),
        "pids": processes and [process.pid for process in processes],
        "driver": ask(lambda _: nvml.nvmlSystemGetDriverVersion()),
    }


_npu = cache(Npu)


def _of_an_npu(logical_id: str) -> dict[str, Any]:
    npu = _npu(int(logical_id))
    return {
        "name": npu.name,
        "clock_mhz": npu.clock_mhz(),
        "most_mhz": npu.clock_mhz(rated=True),
        "celsius": npu.celsius(),
        "watts": npu.watts(),
        "memory_errors": npu.memory_errors(),
        "error_codes": npu.error_codes(),
        "alarm": npu.alarm(),
        "utilisation": npu.utilisation(),
        "pids": npu.pids(),
    }


def main(parent: str) -> None:
    # A driver's library may print, so the answers get the standard output to themselves.
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        die_with_parent(int(parent))
        serve(answers)


def serve(answers: Any) -> None:
    for line in sys.stdin:
        library, name = line.split()
        try:
            reading = (_of_a_gpu if library == "nvml" else _of_an_npu)(name)
        except Exception as error:
            reading = {"error": describe(error)}
        print(json.dumps(reading, default=bytes.decode), file=answers, flush=True)
