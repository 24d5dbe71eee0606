"""All that stepscope replaces in an armed process. A name is patched only if the job imports it.

`doctor` prints this, and a test compares it with what has really changed in a job.
"""

from typing import Literal, NamedTuple

When = Literal["always", "until the first step", "with the watch", "in a window", "in a worker"]


class Patches(NamedTuple):
    when: When
    why: str
    names: tuple[str, ...]


def _within(owners: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for owner in owners.split() for name in names.split())


_STARTS_AND_STOPS = "_prepare_profiler _enable_profiler _disable_profiler"
_LEGACY = "_enable_profiler_legacy _disable_profiler_legacy"
_TOGGLE = "_toggle_collection_dynamic"
# It stands for the class of each optimizer that the job makes.
OPTIMIZER_STEP = "<optimizer class>.step"

PATCHES = (
    Patches(
        "always",
        "counts steps",
        (OPTIMIZER_STEP, "torch.optim.optimizer.Optimizer._patch_step_function"),
    ),
    Patches(
        "always",
        "counts a step that a gradient scaler skips",
        (
            "torch.amp.grad_scaler.GradScaler.step",
            "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler.step",
            "torch_npu.npu.amp.grad_scaler.GradScaler.step",
            "torch_npu.npu.amp.sharded_grad_scaler.ShardedGradScaler.step",
            "torch_npu.npu.amp.sharded_grad_scaler._ShardedGradScaler.step",
            "megatron.core.optimizer.optimizer.MixedPrecisionOptimizer.step",
            "megatron.core.optimizer.optimizer.ChainedOptimizer.step",
        ),
    ),
    Patches(
        "always",
        "reads the gradient norm of a job that clips",
        (
            "torch.nn.utils.clip_grad._clip_grads_with_norm_",
            "torch.nn.utils.clip_grads_with_norm_",
            "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
            ".clip_grad_norm_",
        ),
    ),
    Patches(
        "always",
        "counts a step inside a device graph",
        _within(
            "torch.cuda.graphs.CUDAGraph torch.xpu.graphs.XPUGraph torch_npu.npu.graphs.NPUGraph",
            "capture_begin capture_end replay",
        ),
    ),
    Patches(
        "always",
        "counts the steps of DeepSpeed, or those that STEPSCOPE_STEP names",
        (
            "deepspeed.runtime.engine.DeepSpeedEngine._take_model_step",
            "<the function in STEPSCOPE_STEP>",
            "multiprocessing.spawn.prepare",
        ),
    ),
    Patches(
        "always",
        "counts steps before torch 2.3, and reads the gradient norm before 2.6",
        (
            "torch.nn.utils.clip_grad_norm_",
            "torch.optim.optimizer.Optimizer._hook_for_profile",
            "torch.cuda.amp.grad_scaler.GradScaler.step",
            "torch._dynamo.eval_frame.TorchPatcher.patch",
        ),
    ),
    Patches(
        "always",
        "keeps a window and the job's own profiler apart, since both at once would crash it",
        (
            *_within(
                "torch._C._autograd torch.autograd", f"{_STARTS_AND_STOPS} {_LEGACY} {_TOGGLE}"
            ),
            *_within("torch.autograd.profiler", f"{_STARTS_AND_STOPS} {_TOGGLE}"),
            "torch.autograd.profiler._run_on_profiler_start",
            *_within("torch.autograd.profiler_legacy", _LEGACY),
            *_within(
                "torch_npu.profiler.profiler_interface._ProfInterface", "init_trace finalize_trace"
            ),
        ),
    ),
    Patches(
        "always",
        "takes the place of torch_npu's dynamic profiler",
        (
            *_within("torch_npu.profiler.dynamic_profile", "init step start set_state"),
            "torch_npu.profiler._non_intrusive_profile._NonIntrusiveProfile.init",
        ),
    ),
    Patches(
        "always",
        "notices that a DataLoader worker starts",
        ("torch.utils.data._utils.signal_handling._set_worker_signal_handlers",),
    ),
    Patches(
        "always",
        "notes the role of a worker of Ray's",
        ("ray._private.function_manager.FunctionActorManager.get_execution_info",),
    ),
    Patches(
        "in a worker",
        "sees a window's requests between batches",
        ("torch.utils.data._utils.worker.ManagerWatchdog.is_alive",),
    ),
    Patches(
        "in a worker",
        "notes which item it failed to fetch",
        ("torch._utils.ExceptionWrapper.__init__",),
    ),
    Patches(
        "until the first step",
        "notices the first model, a process group, and backward passes with no optimizer",
        (
            "torch.autograd._engine_run_backward",
            *_within("torch.nn.modules.module.Module", "register_parameter train"),
            *_within("torch.distributed.distributed_c10d", "rendezvous _update_default_pg"),
        ),
    ),
    Patches(
        "with the watch",
        "times data loading and backward, and counts the steps that end with backward",
        (
            "torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
            "torch.autograd._engine_run_backward",
            "torch.autograd.variable.Variable._execution_engine",
        ),
    ),
    Patches(
        "with the watch",
        "times data loading on Ascend, where torch_npu has replaced the loader's method",
        (
            "torch.utils.data.dataloader._SingleProcessDataLoaderIter.__next__",
            "torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__next__",
            *_within(
                "torch_npu.profiler._add_mstx_patch", "original_singlenext original_multinext"
            ),
        ),
    ),
    Patches(
        "with the watch",
        "notes where and when checkpoints are saved",
        (
            "torch.save",
            "safetensors.torch.serialize_file",
            "torch.distributed.checkpoint.filesystem._FileSystemWriter.finish",
            *_within(
                "lightning.fabric.plugins.io.torch_io lightning_fabric.plugins.io.torch_io",
                "_atomic_save",
            ),
        ),
    ),
    Patches(
        "with the watch",
        "gives faulthandler, which notes a fatal signal for us, back to the job when it asks",
        _within("faulthandler", "enable disable is_enabled"),
    ),
    Patches(
        "with the watch",
        "sees the exception that a launcher turns into an exit code",
        _within("torch.multiprocessing.spawn hydra._internal.utils", "sys"),
    ),
    Patches(
        "with the watch",
        "notes the exit code of a process that runs no exit handler",
        ("os._exit",),
    ),
    Patches(
        "always",
        "sees the SIGTERM that Lightning turns into exit code 0",
        tuple(
            f"{package}.trainer.connectors.signal_connector._SignalConnector._sigterm_notifier_fn"
            for package in ("lightning.pytorch", "pytorch_lightning")
        ),
    ),
    Patches(
        "in a window",
        "adds modules, loaders, messages and ranges to the trace",
        (
            *_within("torch.nn.modules.module.Module", "_call_impl compile"),
            *_within("torch.distributed.distributed_c10d.ProcessGroup", "send recv recv_anysource"),
            *_within("torch.autograd.profiler.record_function", "__enter__ __exit__"),
        ),
    ),
    Patches(
        "in a window",
        "with stacks, keeps torch_npu's Python tracer from crashing the job",
        _within("torch_npu.profiler.profiler_interface", "_start_profiler _stop_profiler"),
    ),
    Patches(
        "in a window",
        "with numerics, sees new parameters and stays out of compiled code",
        (
            "torch.nn.modules.module.Module.register_parameter",
            "torch._dynamo.eval_frame._maybe_set_eval_frame",
        ),
    ),
    Patches(
        "in a window",
        "gives the job what the window holds, and hides the window's settings from it",
        (
            *_within("sys", "getprofile setprofile getswitchinterval addaudithook"),
            "threading.setprofile_all_threads",
            "cProfile.Profile.enable",
            "torch._C._swap_tensor_impl",
            *_within("torch.cuda.memory torch_npu.npu.memory", "_record_memory_history"),
        ),
    ),
)
