// The aclnn operators. A kernel takes time by its tensors' sizes, and only a small copy computes anything.
#include <cmath>
#include <cstring>
#include <map>

#include "device.h"

struct Tensor {
    size_t rank, count;
    int type;
    char *data;
    size_t bytes;
    bool is_contiguous;
};
struct Plan {
    int64_t ns;
    std::function<void()> compute;
};

static constexpr double BYTES_PER_NS = 1000, FLOPS_PER_NS = 40'000;
// By aclDataType.
static constexpr size_t ITEM_BYTES[] = {4, 2, 1, 4, 1, 1, 2, 2, 4, 8, 8, 8, 1};
static constexpr size_t MOST_COPIED = 4096;
static int64_t kernel_ns = 20'000;
// torch_npu makes an operator's tensors, asks for its workspace, and launches it on another thread.
static thread_local std::vector<Tensor> operands;
static auto &plans = *new std::map<std::string, std::deque<Plan>>;

static bool is_a_product(const std::string &name) {
    return name == "aclnnMm" || name == "aclnnAddmm" || name == "aclnnMatmul";
}

static int plan(const std::string &name, std::function<void()> compute = [] {}) {
    // The three matrices of a product have mk, kn and mn elements, in whichever order they come.
    double bytes = 0, elements = 1, matrices = 0;
    for (const Tensor &each : operands) {
        bytes += each.bytes;
        if (each.rank > 1 && matrices++ < 3) elements *= each.count;
    }
    operands.clear();
    double flops = is_a_product(name) ? 2 * std::sqrt(elements) : 0;
    Lock lock(device_mutex);
    return plans[name].push_back({int64_t(bytes / BYTES_PER_NS + flops / FLOPS_PER_NS), compute}), 0;
}

static int plan_a_copy(const std::string &name, Tensor to, Tensor from) {
    bool is_plain = to.is_contiguous && from.is_contiguous && to.type == from.type;
    size_t bytes = is_plain && from.bytes <= std::min(to.bytes, MOST_COPIED) ? from.bytes : 0;
    return plan(name, [=] { memmove(to.data, from.data, bytes); });
}

extern "C" {

void fake_set_kernel_ns(int64_t ns) { kernel_ns = ns; }

Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int type, const int64_t *strides,
                        int64_t offset, int, const int64_t *, uint64_t, char *data) {
    size_t item = type < 13 ? ITEM_BYTES[type] : 2, count = 1;
    bool is_contiguous = true;
    for (uint64_t axis = rank; axis--; count *= shape[axis])
        is_contiguous &= shape[axis] == 1 || size_t(strides[axis]) == count;
    operands.push_back({rank, count, type, data + offset * item, count * item, is_contiguous});
    return new Tensor(operands.back());
}
int aclDestroyTensor(Tensor *tensor) { return delete tensor, 0; }

// For the entry points that build.py writes.
int fake_plan(const char *name) { return plan(name); }
int fake_launch(const char *name, Stream *stream) {
    Lock lock(device_mutex);
    Plan next = plans[name].front();
    plans[name].pop_front();
    if (int code = failure("aclnn")) return code;
    auto run = [next, ns = next.ns + kernel_ns](int64_t start) {
        return next.compute(), busy_ns += ns, start + ns;
    };
    return launch(lock, stream, {name, is_a_product(name) ? "AI_CORE" : "AI_VECTOR_CORE", run}), 0;
}

// DDP compares what its ranks have gathered, and that passes through these two.
int aclnnInplaceCopyGetWorkspaceSize(Tensor *to, Tensor *from) {
    return plan_a_copy("aclnnInplaceCopy", *to, *from);
}
int aclnnConstantPadNdGetWorkspaceSize(Tensor *from, void *, void *, Tensor *to) {
    return plan_a_copy("aclnnConstantPadNd", *to, *from);
}
}
