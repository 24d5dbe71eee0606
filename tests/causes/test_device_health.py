"""The driver's readings, through the real nvidia-ml-py and our DCMI calls, over doubles in C."""

import json
import shutil
import subprocess

import pytest
from harness import TESTS, long, python
from npu_harness import npu_variables
from simulated_run import stored_run

from stepscope.analysis import analyse
from stepscope.store.files import write_atomically
from stepscope.store.run_log import DeviceHealth

ON_A_GPU = """
import async_device as device
device.install()
pause = 0
model[0].weight.register_hook(lambda _: device.launch(0.04))
between_steps = device.drain
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the doubles of the drivers' libraries")
    folder = tmp_path_factory.mktemp("drivers")
    source = TESTS / "doubles/driver_libraries.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libdcmi.so"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libdcmi.so")
    return folder


@pytest.fixture
def driver(libraries, tmp_path):
    def state(clock=1980, reasons=0, errors=0, tenants=0, device=0):
        write_atomically(tmp_path / str(device), f"{clock} {reasons} {errors} {tenants}".encode())

    state.environ = {"LD_LIBRARY_PATH": libraries, "DEVICE_STATES": tmp_path}
    return state


def read_by_the_helper(driver, device):
    code = f"""
        import io, sys
        from stepscope.monitor.device_reader import serve
        sys.stdin = io.StringIO({device!r})
        serve(sys.stderr)
    """
    return json.loads(python(code, flags=["-Wignore"], **driver.environ).stderr)


def test_a_gpu_is_found_by_its_uuid(driver):
    driver(1200, 0x20, errors=2, device=1)
    assert read_by_the_helper(driver, "nvml GPU-0a1b2c3d-0000-4000-8000-000000000001") == {
        "name": "GPU 4 (GPU-0a1b2c3d)",
        "utilisation": 97,
        "clock_mhz": 1200,
        "most_mhz": 1980,
        "reasons": 0x20,
        "celsius": 91,
        "watts": 412,
        "most_watts": None,
        "memory_errors": 2,
        "pids": [5_000_000],
        "driver": "570.1",
    }
    assert read_by_the_helper(driver, "nvml GPU-unknown") == {
        "error": "NVMLError_NotFound: Not Found"
    }


@pytest.mark.parametrize(("device", "name"), [(3, "NPU 4, chip 1"), (9, "NPU 9")])
def test_an_npu_is_found_by_its_logical_id(driver, device, name):
    driver(800, errors=1, tenants=1, device=device)
    assert read_by_the_helper(driver, f"dcmi {device}") == {
        "name": name,
        "alarm": 3,
        "utilisation": 88,
        "clock_mhz": 800,
        "most_mhz": 1980,
        "celsius": 55,
        "watts": 310,
        "memory_errors": 1,
        "error_codes": [0x80E01801],
        "pids": [5_000_000, 5_000_001],
    }


def said(job):
    report = analyse(job.control)
    return " ".join([*(f"{f.summary} {f.evidence}" for f in report.findings), *report.notes])


def test_a_throttled_gpu_is_named_with_its_node(launch, driver):
    driver(990, 0x20, tenants=1)
    job = launch(ON_A_GPU, **driver.environ).started()
    job.until(lambda: "thermally throttled since" in said(job) and "other process" in said(job))
    assert f"GPU 3 (GPU-0a1b2c3d) on {job.status()['host']} has been" in said(job)
    assert analyse(job.control).environment["driver"] == "570.1"


@pytest.mark.long
def test_an_npu_is_the_one_that_its_variable_makes_visible(on_npu, driver):
    driver(tenants=2, device=5)
    libraries = f"{npu_variables()['LD_LIBRARY_PATH']}:{driver.environ['LD_LIBRARY_PATH']}"
    environ = driver.environ | {"LD_LIBRARY_PATH": libraries, "ASCEND_RT_VISIBLE_DEVICES": "5,6"}
    job = on_npu(**environ).started()
    job.until(lambda: "is also used by 2 other processes" in said(job))


@pytest.mark.parametrize(("clock", "words"), [long(-1, "does not answer"), (-2, "has crashed")])
def test_a_sick_driver_harms_only_the_helper(launch, driver, unharmed, clock, words):
    driver(clock)
    job = launch(ON_A_GPU, **driver.environ).started()
    job.until(lambda: f"are not known: the driver's library {words}" in said(job))
    assert job.capture(active=1).exists()
    unharmed(job)


def on_devices(tmp_path, *clocks, **options):
    """Each rank has its clock and reasons for the second half of the run."""

    def fill(period, file, is_late):
        rank = file.header.rank
        mhz, reasons, *limit = clocks[rank] if is_late else (1980, 0)
        period.health = DeviceHealth(f"GPU {rank}", period.end, mhz, 1980, reasons)
        period.health.most_watts = limit[0] if limit else 700

    return analyse(stored_run(tmp_path, fill, ranks=len(clocks), device="CUDA", **options))


def test_a_slowdown_is_put_down_to_the_throttled_device(tmp_path):
    report = on_devices(tmp_path, (1980, 0), (990, 0x40), late_us=200_000)
    (finding,) = report.findings
    assert (finding.kind, finding.saving_us) == ("device_throttled", pytest.approx(1e5, rel=0.1))
    assert finding.summary.startswith("GPU 1 on node1 has been thermally throttled since 20")
    assert finding.ranks == [1] and "against 1980 on its peers" in finding.evidence


@pytest.mark.parametrize("state", [(1400, 0x4), (345, 0x1)], ids=["a power cap", "idling"])
def test_what_all_ranks_share_is_no_fault(tmp_path, state):
    report = on_devices(tmp_path, state, state)
    assert report.findings == [] and not any("GPU" in note for note in report.notes)


def test_one_ranks_lower_power_limit_is_a_fault(tmp_path):
    (finding,) = on_devices(tmp_path, (1900, 0x4), (1100, 0x4, 300), (1900, 0x4)).findings
    assert finding.ranks == [1] and "by its power cap" in finding.summary


@pytest.mark.parametrize(
    "state", [(1100, 0x4), (800, None)], ids=["the busiest at the same limit", "an NPU at rest"]
)
def test_a_low_clock_that_is_no_fault(tmp_path, state):
    report = on_devices(tmp_path, (1980, 0), state, (1980, 0))
    assert report.findings == [] and not any("GPU" in note for note in report.notes)


@pytest.mark.parametrize(("alarm", "distrusts"), [(0, None), (1, None), (2, False), (3, True)])
def test_ascends_error_codes_count_by_the_drivers_own_judgement(tmp_path, alarm, distrusts):
    def fill(period, file, is_late):
        codes = {"error_codes": [0x80E01809], "alarm": alarm} if is_late else {"alarm": 0}
        period.health = DeviceHealth("NPU 0", period.end, **codes)

    report = analyse(stored_run(tmp_path, fill, device="NPU"))
    assert ["distrust" in f.remedy for f in report.findings] == [distrusts] * (alarm > 1)
    assert any("0x80e01809" in note for note in report.notes) == (alarm <= 1)


@pytest.mark.parametrize(("processes", "idle"), [(1, 0.02), (2, 0.9)])
def test_the_driver_tells_how_busy_a_device_is_that_the_rank_has_alone(tmp_path, processes, idle):
    def fill(period, file, is_late):
        period.health = DeviceHealth("GPU 0", period.end, utilisation=98, processes=processes)

    device = analyse(stored_run(tmp_path, fill, device="CUDA", busy=0.1)).run.device
    assert device.most_idle_us() / device.step_us == pytest.approx(idle, abs=0.01)


@pytest.mark.thorough
def test_a_server_of_the_jobs_own_on_its_device_is_no_tenant(launch, driver, tmp_path):
    (node := tmp_path / "dev/nvidia0").parent.mkdir()
    node.write_bytes(b"0")
    server = f"file = open({str(node)!r}, 'r+'); kept = __import__('mmap').mmap(file.fileno(), 0)"
    start = f"import subprocess; server = subprocess.Popen([sys.executable, '-c', {server!r} "
    start += "'; print(flush=True); input()'], stdin=-1, stdout=-1); server.stdout.readline()"
    driver(990, 0x20, tenants=2)
    job = launch(ON_A_GPU + start, cold=True, **driver.environ).started()
    job.until(lambda: "other process" in said(job))
    assert "used by 1 other process." in said(job)


@pytest.mark.parametrize(("earlier", "kinds"), [(0, ["device_error"]), (2, [])])
def test_only_new_memory_errors_are_a_finding(tmp_path, earlier, kinds):
    def fill(period, file, is_late):
        period.health = DeviceHealth("GPU 0", period.end, memory_errors=2 if is_late else earlier)

    assert [f.kind for f in analyse(stored_run(tmp_path, fill, device="CUDA")).findings] == kinds


@pytest.mark.parametrize(("busy", "kinds"), [(0.6, ["allocator_retries"]), (1, [])])
def test_the_allocators_retries_count_if_the_device_idles(tmp_path, busy, kinds):
    def fill(period, file, is_late):
        period.counts = {"allocator_retries": period.steps}

    report = analyse(stored_run(tmp_path, fill, device="CUDA", busy=busy))
    assert [finding.kind for finding in report.findings] == kinds


@pytest.mark.parametrize(("infiniband", "is_told"), [(0, True), (10**11, False), (None, False)])
def test_nccl_on_sockets_beside_an_idle_infiniband(tmp_path, infiniband, is_told):
    def fill(period, file, is_late):
        period.counts = {"socket_bytes": 10**10}
        period.counts |= {} if infiniband is None else {"infiniband_bytes": infiniband}

    notes = analyse(stored_run(tmp_path, fill, ranks=2, device="CUDA")).notes
    assert any("NCCL seems to run on sockets" in note for note in notes) == is_told
