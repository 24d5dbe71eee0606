"""The job of a `Composition`. All that it prints after "= " must be the same on every run."""

import contextlib
import cProfile
import ctypes
import faulthandler
import gc
import hashlib
import json
import os
import pickle
import pstats
import random
import resource
import signal
import sqlite3
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from sys import exit as early_exit
from types import SimpleNamespace

import cloudpickle
import torch
import torch.utils.checkpoint

plan = SimpleNamespace(**json.loads(sys.argv[1]))
control = os.environ.get("PROF_CONFIG_PATH")
if plan.device == "sim":
    sys.path.append(str(Path(__file__).parents[1] / "doubles"))
    __import__("simulated_device.runtime").runtime.register()
if plan.device == "npu":
    __import__("torch_npu").npu.set_device(int(os.environ.get("RANK", 0)))
if "gevent" in plan.traits:
    __import__("gevent.monkey").monkey.patch_all()
if "eventlet" in plan.traits:
    __import__("eventlet").monkey_patch()
if "unproved" in plan.traits:
    system = os.uname()
    os.uname = lambda: os.uname_result((*system[:4], "riscv64"))
if "no_monitor" in plan.traits:
    sys.executable = "/no/python"
COMMUNICATION = {"sim": "simccl", "npu": "hccl"}
TASK = """
def work(x: Tensor, n: int):
    while n > 0:
        x = torch.tanh(x @ x)
        n -= 1
    return x
def launch(x: Tensor):
    return torch.jit._fork(work, x, 150)
"""


def tell(*facts):
    os.write(1, f"\n= {' '.join(map(str, facts))}\n".encode())


def digest(*tensors):
    tensors = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
    raw = b"".join(tensor.detach().cpu().float().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(raw).hexdigest()[:16]


def tell_at_native_exit(text):
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"\n= " + text)), None)


def saliency(x: torch.Tensor):
    torch.autograd.backward((x * x).sum())
    return x.grad


class Descent(torch.optim.SGD):
    """A class of the script's own, which cloudpickle copies whole."""


class Noise:
    """From the worker's own generators, which sampling must not draw from."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.rand(()) + random.random()


class Model(torch.nn.Sequential):
    def forward(self, x):
        for index, layer in enumerate(self):
            if "checkpointing" in plan.traits and index in (2, 4):
                reentrant = index == 2 and "ddp" not in plan.traits
                x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=reentrant)
            else:
                x = layer(x)
        return x


class Training:
    def __init__(self):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        layers = [(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(3)]
        self.module = self.model = Model(*sum(layers, ())).to(plan.device)
        if "ddp" in plan.traits:
            torch.distributed.init_process_group(COMMUNICATION.get(plan.device, "gloo"))
            if "fsdp" not in plan.traits:
                self.model = torch.nn.parallel.DistributedDataParallel(self.model)
            torch.manual_seed(1 + torch.distributed.get_rank())
        if "fsdp" in plan.traits:
            from torch.distributed.fsdp import fully_shard

            for part in (*list(self.module)[::2], self.module):
                fully_shard(part)
        self.scaler = torch.amp.GradScaler(plan.device, 2.0**30, enabled="scaler" in plan.traits)
        self.optimizer = Descent(self.module.parameters(), 0.05, momentum=0.9)
        self.averages = [p.detach().clone() for p in self.module.parameters()]
        if plan.compile and torch.__version__ < (2, 8):
            torch._dynamo.config.optimize_ddp = False  # It cannot split a checkpointed graph.
        if plan.compile == "model":
            self.model = torch.compile(self.model, backend="aot_eager")
        if plan.compile == "step":
            self.step = torch.compile(self.step, backend="eager")
        self.unit = torch.jit.CompilationUnit(TASK) if "jit_task" in plan.traits else None
        self.task, self.ranges = None, contextlib.ExitStack()
        options = {"generator": torch.Generator(), "multiprocessing_context": "fork"}
        self.loader = torch.utils.data.DataLoader(
            Noise(), num_workers=1, persistent_workers=True, **options
        )

    def step(self, batches, averages):
        self.optimizer.zero_grad()
        for batch in batches:
            half = torch.float16 if "scaler" in plan.traits else torch.bfloat16
            with torch.autocast(plan.device, half, enabled="amp" in plan.traits):
                loss = self.model(batch).float().pow(2).mean()
            if "scaler" in plan.traits:
                # With a dispatch mode on, torch takes another formula for this gradient.
                loss = self.scaler.scale(loss + (self.model(batch).float() + 2).prod(0).mean() / 99)
            loss.backward()
        if "scaler" in plan.traits:
            self.scaler.unscale_(self.optimizer)
        if "clipping" in plan.traits:
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), 0.1)
        if "scaler" in plan.traits:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        pairs = zip(averages, self.module.parameters(), strict=False)
        return [0.9 * average + 0.1 * weight.detach() for average, weight in pairs]

    def iterate(self, index):
        if self.unit is not None:
            if self.task is not None:
                self.averages[0] += self.task.wait().mean().item()
            self.task = self.unit.launch(torch.eye(48))
        if "long_ranges" in plan.traits and index % 5 == 0:
            self.ranges.close()
            self.ranges.enter_context(torch.profiler.record_function("epoch"))
            handle = torch.ops.profiler._record_function_enter_new("private", None)
            self.ranges.callback(torch.ops.profiler._record_function_exit._RecordFunction, handle)
        if "persistent_workers" in plan.traits:
            tell("batches", digest(*self.loader))
        count = 3 if "accumulation" in plan.traits else 1
        self.averages = self.step(torch.randn(count, 8, 32).to(plan.device).unbind(), self.averages)

    # The events.

    def fork(self):
        if (child := os.fork()) == 0:
            torch.ones(2).cos()
            # Once torch has threads of its own, it may itself hang in a child's exit handlers.
            own = any(event.startswith("own_profiler") for event in plan.events.values())
            (os._exit if own or {"jit_task", "ddp"} & {*plan.traits} else sys.exit)(7)
        tell("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def send_and_receive(self):
        if "ddp" in plan.traits and plan.device == "cpu":
            value, sends = torch.full((2,), 5.0), torch.distributed.get_rank() == 0
            message = value if sends else value.zero_()
            (torch.distributed.send if sends else torch.distributed.recv)(message, int(sends))
            tell("message", message.tolist())

    def loader_workers(self):
        options = {"generator": torch.Generator(), "multiprocessing_context": "fork"}
        tell(sum(torch.utils.data.DataLoader(range(4), num_workers=1, **options)).item())

    def own_profiler(self, make=torch.autograd.profiler.profile):
        with make() as theirs:
            torch.ones(2).cos()
        events = theirs.events() if hasattr(theirs, "events") else theirs.function_events
        tell("profiled", sum(event.name == "aten::cos" for event in events))

    def own_profiler_on_a_thread(self):
        thread = threading.Thread(target=self.own_profiler, args=[torch.profiler.profile])
        thread.start()
        thread.join()

    def own_profiler_in_backward(self):
        leaf = torch.ones(2, requires_grad=True, device=plan.device)
        leaf.register_hook(lambda _: self.own_profiler())
        leaf.sum().backward()

    def own_profiler_with_an_open_range(self):
        self.ranges.close()
        with torch.autograd.profiler.profile():
            outliving = torch.profiler.record_function("outlives").__enter__()
        # It must end with no profiler of the job's running, or the job harms itself.
        self.after_next_steps = [lambda: None, lambda: outliving.__exit__(None, None, None)]

    after_next_steps = ()

    def legacy_profiler(self):
        import torch.autograd.profiler_legacy

        self.own_profiler(torch.autograd.profiler_legacy.profile)

    def own_cprofile(self):
        def counted():
            self.calls += 1

        def finish():
            counted()
            profile.disable()
            rows = pstats.Stats(profile).stats.items()
            tell("calls", [row[0] for key, row in rows if key[2] == "counted"])

        self.calls, profile = 0, cProfile.Profile()
        profile.enable()
        self.after_next_steps = [counted, counted, finish]

    def own_profile_hook(self):
        seen, before = [], sys.getprofile()
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_name))
        digest()
        sys.setprofile(before)
        tell("hook", "digest" in seen)

    def own_trace_hook(self):
        """It takes the hook for a step, and then puts back what it had found there."""

        def note(frame, event, _):
            seen.append((frame.f_code.co_name, event))
            return note

        seen, before = [], sys.gettrace()
        sys.settrace(note)
        digest()
        self.after_next_steps = [lambda: (sys.settrace(before), tell("traced", seen[:3]))]

    def swap_tensors(self):
        first, second = self.averages[:2]
        if hasattr(torch.utils, "swap_tensors") and plan.compile != "step":
            for _ in range(2):
                torch.utils.swap_tensors(first, second)
                tell("swapped", first.shape)

    def pickle_optimizer(self):
        copy = cloudpickle.dumps(Descent)
        tell("small", len(copy) < 20_000, cloudpickle.loads(copy) is Descent)
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def interpreter_settings(self):
        """The sampler changes both, each for an instant."""
        wrong = 0
        for interval in [0.001, 0.02, 0.005] * 100:
            sys.setswitchinterval(interval)
            (gc.enable if interval == 0.005 else gc.disable)()
            sum(range(10_000))
            wrong += abs(sys.getswitchinterval() - interval) > 1e-5
            wrong += gc.isenabled() != (interval == 0.005)
        tell("settings changed", wrong)

    def own_fault_handler(self):
        tell("faulthandler", faulthandler.is_enabled())
        faulthandler.enable()
        tell("faulthandler", faulthandler.is_enabled(), faulthandler.disable())

    def caught_exit(self):
        try:
            type("Trainer", (), {"abort": sys.exit})().abort(7)
        except SystemExit as error:
            tell("exit", error.code, sys.excepthook is sys.__excepthook__)
        tell(cloudpickle.loads(cloudpickle.dumps(sys.exit)) is sys.exit)

    def pickled_functions(self):
        """One was looked up before we came, and one is ours while the watch is on."""
        functions = early_exit, torch.autograd.backward, faulthandler.enable
        tell("pickled", [pickle.loads(pickle.dumps(each)) is each for each in functions])

    def scripted_backward(self):
        if not hasattr(torch.jit, "script"):  # It is gone from torch 2.16.
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tell("saliency", torch.jit.script(saliency)(torch.ones(2, requires_grad=True)).tolist())

    def finalisers(self):
        """SQLite refuses a row from any other thread."""
        database = sqlite3.connect(":memory:")
        database.execute("create table rows(x)")

        class Row:
            def __del__(self):
                database.execute("insert into rows values(0)")

        def add_one():
            row = Row()
            row.itself = row
            time.sleep(0.01)

        def count():
            gc.collect()
            tell("rows", database.execute("select count(*) from rows").fetchone())

        self.after_next_steps = [*[add_one] * 300, count]

    def fork_warning(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if (child := os.fork()) == 0:
                os._exit(0)
        os.waitpid(child, 0)
        tell("warnings", [str(warning.category) for warning in caught])

    def unhandled_sigterm(self):
        tell("weights", digest(*self.module.parameters()))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
        sum(range(10**8))

    def starved_threads(self):
        """Each waits seconds for the GIL, while the stacks of the others keep moving."""

        def descend(depth):
            return depth and descend(depth - 1) + 1

        def work():
            go.wait()
            while time.time() < until:
                descend(400)

        go = threading.Event()
        threads = [threading.Thread(target=work) for _ in range(60)]
        for thread in threads:
            thread.start()
        sys.setswitchinterval(0.04)
        until = time.time() + 5
        go.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(0.005)

    def large_allocation(self):
        tell("allocated", torch.empty(400 << 20, dtype=torch.uint8).numel())

    def kill_the_monitor(self, number=signal.SIGKILL):
        for path in Path(control).glob(f"status/*-{os.getpid()}.json") if control else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(json.loads(path.read_text())["monitor"], number)

    def stop_the_monitor(self):
        self.kill_the_monitor(signal.SIGSTOP)

    def stall(self):
        """Long enough for its evidence to be saved, while the other rank waits."""
        time.sleep(5 * (os.environ.get("RANK", "0") == "0"))

    def evaluation(self):
        for _ in range(70):
            with torch.no_grad(), torch.profiler.record_function("evaluate"):
                self.module(torch.ones(8, 32, device=plan.device))
                time.sleep(0.01)

    def fused_evaluation(self):
        """torch has a path of its own for this, which rounds differently."""
        layer = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True).eval()
        with torch.no_grad():
            tell("fused", digest(layer(torch.randn(2, 9, 32))))

    def transforms(self):
        square = torch.func.vmap(torch.func.grad(lambda x: x.sqrt().sum()))
        with torch.device("meta"):
            torch.nn.Linear(2, 2)(torch.ones(2))
        tell("transformed", digest(square(torch.rand(3, 4))))

    def warnings_and_traces(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.ones(1).std()
            torch.nn.functional.mse_loss(torch.ones(2), torch.ones(2, 1))
            if hasattr(torch.jit, "trace"):
                torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
        tell("warned", [(Path(each.filename).name, each.lineno) for each in caught])

    def compiled_backward(self):
        loss = torch.ones(2, requires_grad=True).sqrt().sum()
        compiler = torch.compile(backend="eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    def compilations(self):
        tell("compiled", dict(torch._dynamo.utils.counters["stats"]))
        tell("breaks", sum(torch._dynamo.utils.counters["graph_break"].values()))

    def checkpoint(self):
        torch.save({"weights": torch.ones(2)}, f"saved{os.environ.get('RANK')}.pt")
        tell("saved", pickle.loads(pickle.dumps(torch.save)) is torch.save)

    def signals(self):
        """They land anywhere: in collections, and in steps that open and close windows."""
        if threading.current_thread() is not threading.main_thread():
            return

        def interrupt(*_):
            raise random.choice([KeyboardInterrupt, TimeoutError])

        def discarded(error):
            frames = (frame for frame, _ in traceback.walk_tb(error.exc_traceback))
            modules = (frame.f_globals.get("__name__", "") for frame in frames)
            excused.append(not any(name.startswith("stepscope.") for name in modules))

        lost, excused = 0, []  # The job's own finalisers lose signals too.
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = discarded
        self.optimizer.zero_grad()
        for _ in range(25):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    _ = [{"ids": [n, n], "more": (n, [n])} for n in range(400)]
                    if "ddp" not in plan.traits:
                        self.optimizer.step()  # With no gradients, it changes nothing.
                time.sleep(0.01)
                lost += 1
            except (KeyboardInterrupt, TimeoutError):
                torch.set_grad_enabled(True)
        sys.unraisablehook = sys.__unraisablehook__
        tell("signals lost", max(lost - sum(excused), 0))


def answers():
    logs = Path(control).glob(f"log/*-{os.getpid()}.log") if control else ()
    return sum(log.read_text().count(" accepted: ") for log in logs)


def ask(config, step):
    """What an operator does, but at a known step."""
    # Counted before the barrier, or a late rank would wait for an answer that it already has.
    before = answers()
    if "ddp" in plan.traits:
        torch.distributed.barrier()
    if not control:
        return
    deadline = time.monotonic() + 10
    if os.environ.get("RANK", "0") == "0":
        start = {"start_step": step + 1 if "ddp" in plan.traits else -1, "prof_dir": "traces"}
        Path(control, "next").write_text(json.dumps(start | config))
        os.replace(Path(control, "next"), Path(control, "profiler_config.json"))
    while answers() == before and time.monotonic() < deadline:
        time.sleep(0.02)


def wait_for_the_close():
    """On a busy machine the job would take all its steps during one close, and meet no window."""
    lifecycle, deadline = sys.modules.get("stepscope.job.agent.lifecycle"), time.monotonic() + 10
    agent = lifecycle and lifecycle.agent
    while agent and agent.runner.phase == "writing" and time.monotonic() < deadline:
        time.sleep(0.01)


def train():
    training, longest = Training(), 0.0
    for index in range(plan.steps):
        if str(index) in plan.requests:
            ask(plan.requests[str(index)], index)
        if index % 3 == 0:
            wait_for_the_close()
        began = time.monotonic()
        training.iterate(index)
        if training.after_next_steps:
            training.after_next_steps.pop(0)()
        elif event := plan.events.get(str(index)):
            getattr(training, event)()
        longest = max(longest, time.monotonic() - began)
    if training.task is not None:
        training.task.wait()
    # The stand-in for CANN computes nothing, so a new tensor holds whatever its memory did.
    averages = [] if plan.device == "npu" else training.averages
    tell("weights", digest(*training.module.parameters(), *averages))
    Path("longest").write_text(str(longest))
    if "ddp" in plan.traits:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return training


def run_operators(finished):
    while not finished.wait(0.002):
        with torch.profiler.record_function("worker"):
            torch.ones(16).sum()


if "address_limit" in plan.traits:  # As under `ulimit -v`, with 100 MB to spare.
    size = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + (510 << 20),) * 2)
tell_at_native_exit(b"exit handler")
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
if "audit_hook" in plan.traits:
    sys.addaudithook(lambda event, arguments: None)
finished = threading.Event()
worker = threading.Thread(target=run_operators, args=[finished], daemon=True)
if "worker_thread" in plan.traits:
    worker.start()
if "training_thread" in plan.traits:
    trainer = threading.Thread(target=train)
    trainer.start()
    trainer.join()
else:
    training = train()
finished.set()
if worker.is_alive():
    worker.join()
if plan.ending == "exception":
    raise ValueError("the job's own")
if plan.ending == "segfault":
    signal.raise_signal(signal.SIGSEGV)
if plan.ending in ("sigterm", "ctrl-c"):
    signal.raise_signal(signal.SIGTERM if plan.ending == "sigterm" else signal.SIGINT)
sys.exit(3 if plan.ending == "exit" else 0)
