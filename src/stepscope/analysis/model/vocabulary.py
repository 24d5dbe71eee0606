"""What the names in a trace mean."""

import re

from stepscope.analysis.model.trace import Kind

STEP = re.compile(r"^ProfilerStep#(\d{1,18})$")

# torch's own ranges, in a trace that does not tell ranges from operators.
KNOWN_RANGE = re.compile(
    r"^(ProfilerStep#|Optimizer\.|enumerate\(Data|Forward#|DistributedDataParallel\.|## "
    r"|(nccl|gloo|hccl|mpi):[^:])"
)
# Each also covers what people, Megatron and Lightning call that phase.
DATA = re.compile(
    r"^enumerate\(Data|^(## )?(data|data[-_ ]?load\w*|data loading|load_batch|get_batch"
    r"|next_batch|batch-generator)( ##)?$|dataloader_next$",
    re.IGNORECASE,
)
FORWARD = re.compile(
    r"^Forward#|^(Distributed|FullySharded)?DataParallel\.forward$|^(## )?forward(-compute| ##)?$",
    re.IGNORECASE,
)
BACKWARD = re.compile(r"^(## )?backward(-compute| ##)?$|Strategy\.backward$", re.IGNORECASE)
OPTIMIZER = re.compile(r"^Optimizer\.(step|zero_grad)#|^(## )?optimizer( ##)?$", re.IGNORECASE)
OPTIMIZER_STEP = re.compile(r"^Optimizer\.step#")
AUTOGRAD = re.compile(r"^autograd::engine::|^torch[.:]+distributed[.:]+(ddp\.)?reducer::")
MODULE_FRAME = re.compile(r"^nn\.Module: ")
COLLECTIVE = re.compile(
    r"^(nccl|gloo|hccl|mpi):[^:]|^c10d::|^_c10d_functional::|^record_param_comms"
)
# They are the model's also where it is frozen.
LAYER = re.compile(
    r"^aten::(linear|matmul|[ab]?(dd)?b?mm|conv(olution|\dd|_transpose\dd)|embedding|einsum|lstm|gru"
    r"|\w*attention\w*|\w*(layer|batch|group|rms)_norm|_transformer\w+)$|^CompiledFunction$"
)
ARITHMETIC = re.compile(r"^(aten|npu|mkl|mkldnn)::|^(cpp|triton)_")

SYNC = re.compile(
    r"^(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$"
    r"|aclrtSynchronize(Stream|Device|Event)"
)
LAUNCH = re.compile(r"Launch(Cooperative)?Kernel")
BLOCKING_COPY = re.compile(r"^Memcpy DtoH.*Pageable")
COMPILATION = re.compile(r"\(dynamo_timed\)$|^_?compile\.compile_inner|^entire_frame_compile")
FUSED = re.compile(r"_fused_|_foreach_|multi_tensor|npu_apply_|[Ff]used")
FORMAT_CONVERSION = re.compile(r"TransData|trans_data", re.IGNORECASE)
NAN_CHECK = re.compile(r"^aten::(isnan|_is_any_true|any|is_nonzero|item)$")
COLLECTION = re.compile(r"^(Python )?GC$")

_DEVICE_COLLECTIVE = re.compile(r"^(void )?(nccl|rccl|msccl).*Kernel|^hcom_|^hccl", re.IGNORECASE)
_DEVICE_COPY = re.compile(r"^(Memcpy|Memset|dma)|MEMCPY")
_ASCEND_CONTROL = re.compile(r"^(EVENT|NOTIFY|PROFIL|STREAM|MODEL|PLACE|WRITE|Notify|mstx|MSTX)")
_ASCEND_LINK = re.compile(r"^(HCCL|COMMUNICATION|SDMA|RDMA|FFTS_PLUS)")


def kernel_kind(name: str) -> Kind:
    if _DEVICE_COLLECTIVE.search(name):
        return Kind.COMMUNICATION
    return Kind.MEMORY if _DEVICE_COPY.search(name) else Kind.COMPUTE


def ascend_kind(name: str, core: str) -> Kind:
    """`core` is the Accelerator Core of kernel_details.csv, or the Task Type of trace_view.json."""
    if _DEVICE_COPY.search(core) or "MEMCPY" in name:
        return Kind.MEMORY
    if _ASCEND_CONTROL.match(core) or (name.isupper() and _ASCEND_CONTROL.match(name)):
        return Kind.IGNORED
    if _ASCEND_LINK.match(core) or _DEVICE_COLLECTIVE.search(name) or "AicpuKernel" in name:
        return Kind.COMMUNICATION
    return Kind.AI_CPU if core == "AI_CPU" else Kind.COMPUTE
