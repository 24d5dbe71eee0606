import json
import os
import pwd
import socket
import struct
import time
from pathlib import Path

import pytest
from doubles.daemons import BY_STEPS, datagram
from harness import cli, load_trace, names, steps_in
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.analysis import analyse
from stepscope.config.loader import from_data
from stepscope.errors import StepscopeError
from stepscope.monitor.daemon import translate
from stepscope.protocol.daemon import config_text, endpoints, poll
from stepscope.store.files import daemon_folder

NPUTRACE = """ACTIVITIES_LOG_FILE={}
PROFILE_START_ITERATION=0
PROFILE_START_STEP={}
ACTIVITIES_ITERATIONS=2
  PROFILE_RECORD_SHAPES=true
PROFILE_PROFILE_MEMORY=true
PROFILE_WITH_STACK=true
PROFILE_WITH_FLOPS=true
PROFILE_WITH_MODULES=true
PROFILE_ACTIVITIES=NPU,CPU
PROFILE_ANALYSE=false
PROFILE_ASYNC_MODE=true
PROFILE_PROFILER_LEVEL=Level1
PROFILE_AIC_METRICS=MemoryUB
PROFILE_L2_CACHE=true
PROFILE_OP_ATTR=true
PROFILE_MSPROF_TX=true
PROFILE_GC_DETECT_THRESHOLD=0.1
PROFILE_DATA_SIMPLIFICATION=false
PROFILE_EXPORT_TYPE=Db
PROFILE_HOST_SYS=cpu,mem
PROFILE_SYS_IO=true
PROFILE_SYS_INTERCONNECTION=true
PROFILE_MSTX_DOMAIN_INCLUDE=a,b
PROFILE_MSTX_DOMAIN_EXCLUDE=None
PROFILE_IS_RANK=true
PROFILE_RANK_LIST=0,2"""


@pytest.fixture
def armed(launch):
    def start(setup="", **environ):
        # Kineto reads its variable as torch is imported.
        cold = "KINETO_USE_DAEMON" in environ
        job = launch(
            setup, cold=cold, PROF_CONFIG_PATH="", **(environ or {"MSMONITOR_USE_DAEMON": 1})
        )
        job.control = daemon_folder()
        return job.started()

    return start


def saved(job, count):
    def traces():
        return [Path(o["trace"]) for o in job.status()["outcomes"] if o["kind"] == "saved"]

    job.until(lambda: len(traces()) >= count, f"trace {count}")
    return traces()[count - 1]


def test_every_option_of_nputrace_becomes_what_a_file_would_say():
    order = translate(NPUTRACE.format("out", 7), 1)
    on = ["record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"]
    ascend_on = ["l2_cache", "op_attr", "msprof_tx", "sys_io", "sys_interconnection"]
    ascend = {"profiler_level": "Level1", "aic_metrics": "MemoryUB", "gc_detect_threshold": 0.1}
    ascend |= {"data_simplification": False, "export_type": ["db"], "host_sys": ["cpu", "mem"]}
    ascend |= {"mstx_domain_include": ["a", "b"]} | dict.fromkeys(ascend_on, True)
    file = {"prof_dir": "out", "start_step": 7, "active": 2, "activities": ["NPU", "CPU"]}
    file |= {"rank_list": [0, 2]} | dict.fromkeys([*on, "is_rank", "async_mode"], True)
    assert order.request.config.values == from_data(file | {"experimental_config": ascend}).values
    assert not order.notes


def test_usual_addresses():
    dynolog, msmonitor = endpoints({"SLURM_JOB_ID": "42", "HOME": "/elsewhere"})
    assert (dynolog.address, dynolog.client_folder, dynolog.job) == ("\0dynolog\0", None, 42)
    assert (msmonitor.address, msmonitor.job) == (
        f"{pwd.getpwuid(os.getuid()).pw_dir}/dynolog.sock",
        0,
    )
    assert endpoints({"KINETO_IPC_SOCKET_DIR": "/d/"})[0].client_folder == "/d/"
    assert endpoints({"STEPSCOPE_DYNOLOG_SOCKET": "@mine"})[0].address == "\0mine\0"


lines = st.builds(
    "{}={}".format,
    st.sampled_from([line.partition("=")[0] for line in (NPUTRACE + "\n" + BY_STEPS).splitlines()]),
    st.text(max_size=6) | st.integers().map(str) | st.sampled_from(["true", "None", "a.json"]),
)
texts = st.lists(lines, max_size=4).map(lambda found: "\n".join(["ACTIVITIES_LOG_FILE=a", *found]))


@settings(max_examples=200)
@given(
    st.binary(max_size=80)
    | (st.binary() | texts.map(str.encode)).map(lambda b: datagram(b"req", b))
)
def test_any_datagram_is_a_valid_request_or_a_reason(received):
    try:
        config = translate(config_text(received), 1).request.config
    except StepscopeError as reason:
        assert len(str(reason)) > 10
    else:
        assert from_data(config.given) == config


@pytest.mark.long
def test_our_poll_is_what_torchs_own_client_sends_and_the_double_drives_that_client(
    daemons, launch
):
    daemon = daemons()
    job = launch(cold=True, KINETO_USE_DAEMON=1, STEPSCOPE_DISABLE=1, SLURM_JOB_ID=42)
    job.until(lambda: daemon.messages(b"req") or time.sleep(0.1))
    theirs = daemon.messages(b"req")[0]
    pids = struct.unpack_from(f"{(len(theirs) - 56) // 4}i", theirs, 56)
    assert pids[:2] == (job.process.pid, os.getpid()) and poll(pids, 42) == theirs
    daemon.hand_out(BY_STEPS.format(job.folder / "trace.json"))
    job.until((job.folder / f"trace_{job.process.pid}.json").exists)


@pytest.mark.long
def test_gputrace_with_a_daemon_that_starts_late_and_restarts(daemons, armed, unharmed):
    job = armed()
    assert "not reached: nothing listens there" in cli("status").stdout
    daemon, wanted = daemons(), job.folder / f"out/trace_{job.process.pid}.json"
    daemon.hand_out(BY_STEPS.format(job.folder / "out/trace.json"))
    assert saved(job, 1) == wanted
    first = steps_in(wanted)
    assert len(first) == 3 and first[0] % 10 == 0 and daemon.messages(b"ctxt")
    assert not daemon.messages(b"npuTraceStatus")
    assert json.loads(cli("doctor", "--json").stdout)["checks"][-2]["verdict"] != "problem"
    assert f"dynolog at {daemon.path}: reached" in cli("status").stdout

    daemon.stop()
    job.until(lambda: "reached" not in job.status()["daemons"].values())
    daemon, start = daemons(), time.time() + 3
    daemon.hand_out(
        f"ACTIVITIES_LOG_FILE=out/trace.json\nPROFILE_START_TIME={start * 1000:.0f}\n"
        "ACTIVITIES_DURATION_MSECS=300\nPROFILE_PROFILE_MEMORY=true\nPROFILE_MEMORY=true\n"
        "REQUEST_TRACE_ID=77"
    )
    manifest = json.loads(Path(f"{saved(job, 2)}.manifest").read_text())
    assert manifest["started"] >= start and not manifest["partial"] and manifest["steps"] <= 31
    steps = [e for e in load_trace(wanted)["traceEvents"] if "ProfilerStep#" in e.get("name", "")]
    assert sum(step["dur"] for step in steps) > 280_000 and load_trace(wanted)["trace_id"] == "77"
    assert "[memory]" in names(wanted, "cpu_instant_event") and "no allocator snapshot" in job.log
    assert steps_in(f"{wanted}.1") == first
    unharmed(job)
    assert os.listdir(Path(daemon.path).parent) == ["dynolog"]


@pytest.mark.long
def test_nputrace_and_status_reports(daemons, armed):
    daemon, job = daemons("dynolog.sock"), armed()
    start = job.value("step") + 200
    daemon.hand_out(NPUTRACE.format(job.folder / "out", start))
    trace = saved(job, 1)
    assert trace.parents[1] == job.folder / "out" and steps_in(trace) == [start, start + 1]
    assert daemon.client.startswith(b"\0dynoconfigclient") and daemon.client.endswith(b"\0")
    reports = [
        struct.unpack("5i4xq", message[40:]) for message in daemon.messages(b"npuTraceStatus")
    ]
    assert reports[0][0] == 0 and reports[-1][1] > reports[0][1]
    assert (2, start, start + 2, job.process.pid, 0) in [(r[0], *r[2:]) for r in reports]

    daemon.hand_out(NPU_MONITOR.format("true", "false"))
    job.until(lambda: "it needs msMonitor's plug-in" in job.log)


NPU_MONITOR = """NPU_MONITOR_START={}
NPU_MONITOR_STOP={}
DURATION=0
MSPTI_ACTIVITY_KIND=Marker,Kernel
NPU_MONITOR_LOG_FILE="""
PLUG_IN = """
import threading, types
class Proxy:
    def enable_dyno_npu_monitor(self, options):
        assert all(type(text) is str for text in [*options, *options.values()])
        profiling = torch._C._autograd._profiler_enabled()
        heard.append((options, threading.current_thread().name, profiling))
    def finalize_dyno(self):
        print("finalized", flush=True)
heard = []
sys.modules["IPCMonitor"] = types.SimpleNamespace(PyDynamicMonitorProxy=Proxy)
"""


@pytest.mark.thorough
def test_npu_monitor_goes_to_the_plug_in_and_takes_turns_with_windows(daemons, armed):
    daemon, job = daemons("dynolog.sock"), armed(PLUG_IN)

    def told_state():
        reports = daemon.messages(b"npuMonitorStatus")
        return struct.unpack("5i4xq", reports[-1][40:])[0] if reports else None

    job.until(lambda: told_state() == 0)
    job.outcome(job.ask(seconds=4), ["opened"])
    daemon.hand_out(NPU_MONITOR.format("true", "false"))
    job.until(lambda: told_state() == 1)
    ((options, thread, profiling),) = job.value("heard")
    assert (thread, profiling) == ("MainThread", False)
    assert options["NPU_MONITOR_LOG_FILE"] == "" and options["NPU_MONITOR_START"] == "true"

    request = job.ask(active=1)
    job.until(lambda: "the window waits: dyno npu-monitor has the profiler" in job.log)
    daemon.hand_out(NPU_MONITOR.format("false", "true"))
    assert job.trace(request).exists() and len(job.value("heard")) == 2
    job.until(lambda: told_state() == 0)
    job.finish()
    assert "finalized" in job.output


def test_nonsense_is_dropped_with_a_reason(daemons, armed, unharmed):
    daemon, job = daemons(), armed()
    job.until(lambda: daemon.client)
    nonsense = {
        b"hi": "shorter than a header",
        datagram(b"req", b"abc")[:-1]: "not what its header says",
        datagram(b"what", b""): "unknown type",
        datagram(b"req", b"\xff"): "not UTF-8",
        datagram(b"req", b"ACTIVITIES_LOG_FILE=a\nACTIVITIES_ITERATIONS=x"): "a whole number",
        datagram(b"req", b"a" * 70_000): "larger than 64 KiB",
    }
    daemon.answers = list(nonsense)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stranger:
        stranger.sendto(datagram(b"req", BY_STEPS.format("foreign.json").encode()), daemon.client)
    job.until(lambda: all(why in job.log for why in [*nonsense.values(), "from another socket"]))
    unharmed(job)
    assert not list(job.folder.glob("foreign*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can speak as another user")
@pytest.mark.parametrize("allowed", ["", "12345"])
def test_another_user_is_believed_only_when_allowed(daemons, armed, allowed):
    daemon = daemons()
    daemon.uid = 12345
    daemon.hand_out(BY_STEPS.format("theirs.json"))
    job = armed(MSMONITOR_USE_DAEMON=1, STEPSCOPE_DAEMON_UIDS=allowed)
    if allowed:
        assert saved(job, 1).name.startswith("theirs")
    else:
        job.until(lambda: "runs as uid 12345, which STEPSCOPE_DAEMON_UIDS" in job.log)
        assert not job.status()["outcomes"]


@pytest.mark.long
def test_with_the_old_variable_kineto_stays_out_of_it(daemons, armed):
    daemon, job = daemons(), armed(KINETO_USE_DAEMON=1)
    daemon.hand_out(BY_STEPS.format(job.folder / "trace.json"))
    saved(job, 1)
    job.do("with torch.profiler.profile(): pass")
    time.sleep(6)  # Longer than Kineto's own polling interval.
    assert len(list(Path(daemon.path).parent.glob("dynoconfigclient*"))) == 1
    assert len(list(job.folder.glob("trace*.json"))) == 1
    assert job.value("os.environ['KINETO_USE_DAEMON']") == "1"
    assert job.output.count("deprecated") == 1


@pytest.mark.thorough
def test_nputrace_on_the_real_torch_npu(daemons, on_npu):
    daemon = daemons("dynolog.sock")
    job = on_npu(PROF_CONFIG_PATH="", MSMONITOR_USE_DAEMON=1)
    job.control = daemon_folder()
    job.started()
    request = NPUTRACE.format(job.folder / "out", -1).replace("TYPE=Db", "TYPE=Text")
    daemon.hand_out(
        request.replace("ANALYSE=false", "ANALYSE=true").replace("MODE=true", "MODE=false")
    )
    (digest,) = analyse(saved(job, 1)).ranks
    assert len(digest.steps) == 2 and digest.device.kernels
