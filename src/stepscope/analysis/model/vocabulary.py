"""What the names in a trace mean."""

import re

from stepscope.analysis.model.trace import Kind

STEP = re.compile(r"^ProfilerStep#(\d{1,18})$")

# torch's own ranges, in a trace that does not tell ranges from operators.
KNOWN_RANGE = re.compile(
    r"^(ProfilerStep#|Optimizer\.|enumerate\(Data|Forward#|DistributedDataParallel\.|## "
    r"|nn\.Module: "
    r"|(nccl|gloo|hccl|xccl|ucc|mpi):[^:])"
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
# Before torch 1.11, these are all that a trace shows of autograd.
BACKWARD_NODE = re.compile(r"^[\w:]+Backward\d*$|^torch::autograd::(AccumulateGrad|CopySlices)$")
MODULE = re.compile(r"^nn\.Module: ")
COLLECTIVE = re.compile(
    r"^(nccl|gloo|hccl|xccl|ucc|mpi):[^:]|^c10d::|^_c10d_functional::|^record_param_comms"
    r"|^(symm_mem|_C_custom_ar|vllm|sgl_kernel|sglang)::(?!fused)\w*(all_?(reduce|gather)|reduce_scatter|all_to_all)"
)
# They are the model's also where it is frozen.
LAYER = re.compile(
    r"^aten::(linear|matmul|[ab]?(dd)?b?mm|conv(olution|\dd|_transpose\dd)|embedding|einsum|lstm|gru"
    r"|\w*attention\w*|\w*(layer|batch|group|rms)_norm|_transformer\w+)$|^CompiledFunction$"
)
ARITHMETIC = re.compile(r"^(aten|npu|mkl|mkldnn)::|^(cpp|triton)_")

SYNC = re.compile(
    r"^(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$"
    r"|aclrtSynchronize(Stream|Device|Event)|^(ur|pi)(QueueFinish|Events?Wait)$|^ze\w+HostSynchronize"
)
LAUNCH = re.compile(r"Launch(Cooperative)?Kernel|KernelLaunch")
DRIVER_WORK = re.compile(
    r"^(cuda|cu|hip|aclrt|AscendCL@aclrt)\w*?(Malloc|Free|Alloc|HostRegister|Module(?!Launch)|Library"
    r"|Create|Init|GetDeviceProp|Func[GS]etAttr|Mem(Map|Unmap|Release|SetAccess))|aclMallocMemInner"
)
OPERATOR_COMPILATION = re.compile(r"aclopCompile")
# Of the calls into CANN, only these are read.
CANN_CALL = re.compile(
    rf"{SYNC.pattern}|{OPERATOR_COMPILATION.pattern}|aclrt(Malloc|Free)|aclMallocMemInner"
)
BLOCKING_COPY = re.compile(r"^Memcpy DtoH.*Pageable")
COMPILATION = re.compile(r"\(dynamo_timed\)$|^_?compile\.compile_inner|^entire_frame_compile")
FUSED = re.compile(r"_fused_|_foreach_|multi_tensor|npu_apply_|[Ff]used")
FORMAT_CONVERSION = re.compile(r"TransData|trans_data", re.IGNORECASE)
NAN_CHECK = re.compile(r"^aten::(isnan|_is_any_true|any|is_nonzero|item)$")
COLLECTION = re.compile(r"^(Python )?GC$")

# A collective may launch these too, to scale or to pack its tensors.
TORCHS_KERNEL = re.compile(r"at::(native|cuda)::|^triton_|^aclnn")
ASCEND_COLLECTIVE = re.compile(r"^hcom_")
_DEVICE_COLLECTIVE = re.compile(
    r"^(void )?(nccl|rccl|msccl).*Kernel|^hcom_|^hccl|oneccl|\b(ccl|mscclpp|deep_ep|dpsk::ep)::"
    r"|nvshmem|userbuffers|cross_device_reduce"
    r"|^(?!.*(gemm|matmul)).*(?<!sm)(all_?(reduce|gather|to_?all|2all)|reduce_?scatter)",
    re.IGNORECASE,
)
_DEVICE_COPY = re.compile(r"^(Memcpy|Memset|dma)|MEMCPY")
_ASCEND_CONTROL = re.compile(
    r"^(EVENT|NOTIFY|PROFIL|STREAM|MODEL|PLACE|WRITE|Write|Notify|mstx|MSTX)"
)
_ASCEND_LINK = re.compile(r"^(HCCL|COMMUNICATION|SDMA|RDMA|FFTS_PLUS)")


def collective_name(name: str) -> str:
    """Strips the number from a collective's name.

    Ascend numbers each call, as in hcom_allReduce__586_0_1.
    """
    return re.sub(r"[_\d]*(@.*)?$", "", name) if name.startswith("hcom_") else name


def kernel_kind(name: str) -> Kind:
    if _DEVICE_COLLECTIVE.search(name) and not TORCHS_KERNEL.search(name):
        return Kind.COMMUNICATION
    return Kind.MEMORY if _DEVICE_COPY.search(name) else Kind.COMPUTE


def ascend_kind(name: str, core: str) -> Kind:
    """Classifies an Ascend kernel.

    `core` is the Accelerator Core of kernel_details.csv, or the Task Type of trace_view.json.
    """
    if _DEVICE_COPY.search(core) or "MEMCPY" in name:
        return Kind.MEMORY
    if _ASCEND_CONTROL.match(core) or (name.isupper() and _ASCEND_CONTROL.match(name)):
        return Kind.IGNORED
    if (
        _ASCEND_LINK.match(core)
        or name.lower().startswith(("hcom_", "hccl"))
        or "AicpuKernel" in name
    ):
        return Kind.COMMUNICATION
    return Kind.AI_CPU if core == "AI_CPU" else Kind.COMPUTE


# torch.compile numbers its regions, graphs and kernels in the order in which it meets them.
_SERIAL_NUMBER = re.compile(
    r"(^Torch-Compiled Region|^## Call CompiledFxGraph|^(?:triton|cpp)_\w*?fused\w*?|^triton_)"
    r"(?:: [\d/_]+| \w+ ##|_\d+)$"
)


def without_serial_numbers(name: str) -> str:
    return _SERIAL_NUMBER.sub(r"\1", name)
