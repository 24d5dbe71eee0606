"""The helper's program. For each device that it is told on a line, it prints a reading as JSON."""

import json
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from stepscope.errors import describe
from stepscope.native import dcmi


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
        """A newer name replaces an older one, in the library and in the driver."""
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


_npu = cache(dcmi.Npu)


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


def serve(answers: Any) -> None:
    for line in sys.stdin:
        library, name = line.split()
        try:
            reading = (_of_a_gpu if library == "nvml" else _of_an_npu)(name)
        except Exception as error:
            reading = {"error": describe(error)}
        print(json.dumps(reading, default=bytes.decode), file=answers, flush=True)
