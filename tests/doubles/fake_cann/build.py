"""Lays out a toolkit for an unpacked torch_npu wheel: `build.py FOLDER`.

It prints the variables that a job needs, for a shell. It imports no torch.
"""

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
_LIBRARIES = """hccl hcomm acl_op_compiler ge_runner graph acl_tdt_channel opapi nnopbase msprofiler
    ascend_hal ascend_dump ms_tools_ext""".split()  # noqa: SIM905
_PREFIXES = rb"acl[A-Z]|acl(?:rt|op|mdl|nn|prof)|Msprof|halGet|rt[A-Z]|Hccl|mstx|_ZN2ge"
_NAME = rb"\0((?:%b)\w+)(?=\0)" % _PREFIXES
# torch_npu takes an older path where one of these is absent, and they would need real answers.
_ABSENT = re.compile(
    "aclprofGetSupportedFeatures|aclrtPointerGetAttributes|aclrtGetDeviceInfo|aclrtValueW"
    "|HcclGetCommConfigCapability|HcclCreateSubCommConfig|Hccl.*(Scalable|ClusterInfo)"
)
_HEADER = "int fake_plan(char *), fake_launch(char *, void *); static int handle;"


def _entry(name):
    """What the C++ files leave out succeeds, and does nothing."""
    if re.fullmatch(r"(acl|aclop|aclprof|mstxDomain)Create\w+", name):
        return f"void *{name}(void) {{ return &handle; }}"
    if not name.startswith("aclnn"):
        return f"int {name}(void) {{ return 0; }}"
    if name != (kernel := name.removesuffix("GetWorkspaceSize")):
        return f'int {name}(void) {{ return fake_plan("{kernel}"); }}'
    return f'int {name}(void *a, long b, void *c, void *s) {{ return fake_launch("{name}", s); }}'


def _entries(wheel, own_source):
    library = (wheel / "torch_npu/lib/libtorch_npu.so").read_bytes()
    names = {name.decode().removesuffix("GetWorkspaceSize") for name in re.findall(_NAME, library)}
    names |= {f"{name}GetWorkspaceSize" for name in names if name.startswith("aclnn")}
    names -= set(re.findall(r"^\S.*?\b((?:acl|Hccl|mstx)\w+)\(", own_source, re.MULTILINE))
    return "\n".join([_HEADER, *(_entry(n) for n in sorted(names) if not _ABSENT.match(n))])


def _lay_out(wheel, home):
    tool = home / "tools/profiler/profiler_tool/analysis/msprof/msprof.py"
    for folder in (
        "lib64",
        "opp/vendors",
        "runtime",
        "compiler",
        "tools/profiler/bin",
        tool.parent,
    ):
        (home / folder).mkdir(parents=True, exist_ok=True)
    tool.write_text((HERE / "msprof.py").read_text())
    (program := home / "tools/profiler/bin/msprof").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(tool)])} "$@"\n'
    )
    program.chmod(0o755)
    # As one unit, it compiles in a third of the time.
    source = "".join(path.read_text() for path in sorted(HERE.glob("*.cpp")))
    (home / "cann.cpp").write_text(source)
    (home / "entries.c").write_text(_entries(wheel, source))
    flags = ["-shared", "-fPIC", "-pthread", f"-I{HERE}", "-o", "lib64/libascendcl.so"]
    subprocess.run(["cc", "-c", "-fPIC", "entries.c"], cwd=home, check=True)
    subprocess.run(["c++", "-std=c++17", *flags, "cann.cpp", "entries.o"], cwd=home, check=True)
    for name in _LIBRARIES:
        (home / f"lib64/lib{name}.so").unlink(missing_ok=True)
        (home / f"lib64/lib{name}.so").symlink_to("libascendcl.so")
    (home / "done").touch()


def variables(wheel):
    """Builds it beside the wheel, once for each version of the source."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    home = wheel.with_name(f"cann-{wheel.name}-{hashlib.sha256(sources).hexdigest()[:12]}")
    home.mkdir(exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "done").exists():
            _lay_out(wheel, home)
    return {
        "LD_LIBRARY_PATH": f"{home}/lib64",
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": f"{home}/opp",
        "PATH": f"{home}/tools/profiler/bin:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(wheel), str(HERE.parent)]),
    }


if __name__ == "__main__":
    found = variables(Path(sys.argv[1]).resolve())
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in found.items()))
