// AscendCL: contexts, memory, streams, events and graphs. The codes are those of rt_error_codes.h,
// and each refusal is one that CANN's own runtime makes.
#include <cstdio>
#include <cstring>
#include <map>

#include "device.h"

enum {
    CONTEXT_NULL = 107002,
    TIMESTAMP_INVALID = 107006,
    STREAM_CAPTURED = 107027,
    EVENT_CAPTURED = 107028,
    STREAM_NOT_CAPTURED = 107029,
    CAPTURE_MODE_NOT_SUPPORT = 107030,
    CAPTURE_WRONG_THREAD = 107038,
    MEMORY_ALLOCATION = 207001,
    EVENT_NOT_COMPLETE = 507006,
};
enum { TIME_LINE = 8, GLOBAL_MODE = 0, RELAXED_MODE = 2, DEVICES = 2, DRIVER = 7 };

struct Event {
    bool is_timed, is_destroyed = false;
    Time time = std::make_shared<int64_t>(0);
    Graph *graph = nullptr;
};

static size_t memory_bytes = 32ULL << 30, used_bytes;
static auto &blocks = *new std::map<void *, size_t>;
static bool contexts[DEVICES];
static thread_local bool *context;
static thread_local int capture_mode = GLOBAL_MODE;

static bool is_capturing(Graph *graph) {
    for (Stream *stream : streams)
        if (stream->capture && (!graph || stream->capture == graph)) return true;
    return false;
}

static bool is_captured(Event *event) {
    if (event->is_destroyed) {  // CANN would read freed memory.
        fputs("fake CANN: an event was used after it was destroyed\n", stderr);
        abort();
    }
    return event->graph && is_capturing(event->graph);
}

static bool forbids_blocking_calls() {
    for (Stream *stream : streams) {
        Graph *graph = stream->capture;
        if (!graph || graph->mode == RELAXED_MODE || capture_mode == RELAXED_MODE) continue;
        if (graph->thread == thread_id()) return true;
        if (graph->mode == GLOBAL_MODE && capture_mode == GLOBAL_MODE) return true;
    }
    return false;
}

static int synchronize(Lock &lock, const char *name, std::vector<Stream *> all) {
    if (!context) return CONTEXT_NULL;
    int64_t began = now_ns();
    for (Stream *stream : all)
        if (stream->capture) return STREAM_CAPTURED;
    for (Stream *stream : all) wait_for(lock, mark(lock, stream));
    add_call_to_the_profile(name, began);
    return 0;
}

extern "C" {

void fake_set_memory(size_t bytes) { memory_bytes = bytes; }

const char *aclrtGetSocName() { return "Ascend910B1"; }
int aclsysGetCANNVersion(int package, char *version) { return strcpy(version, package == DRIVER ? "25.2.0" : "8.2.RC1"), 0; }
const char *aclGetRecentErrMsg() { return ""; }
size_t aclGetCompileoptSize(int) { return 8; }
int aclGetCompileopt(int, char *value, size_t) { return strcpy(value, "disable"), 0; }

int aclrtGetDeviceCount(uint32_t *count) { return *count = DEVICES, 0; }
int aclrtSetDevice(int device) { return *(context = contexts + device) = true, 0; }
int aclrtGetDevice(int *device) { return context ? *device = context - contexts, 0 : CONTEXT_NULL; }
int aclrtGetCurrentContext(bool **out) { return (*out = context) ? 0 : CONTEXT_NULL; }
int aclrtSetCurrentContext(bool *given) { return context = given, 0; }
int aclrtGetPrimaryCtxState(int device, uint32_t *, int *on) { return *on = contexts[device], 0; }

// Memory is the host's. Its pages are not touched, so a large tensor costs nothing.

int aclrtGetMemInfo(int, size_t *left, size_t *total) {
    return *total = memory_bytes, *left = memory_bytes - std::min(used_bytes, memory_bytes), 0;
}
int aclrtMalloc(void **out, size_t size, int) {
    ENTER;
    if (used_bytes + size > memory_bytes || !(*out = calloc(1, size))) return MEMORY_ALLOCATION;
    return used_bytes += blocks[*out] = size, 0;
}
int aclrtMallocAlign32(void **out, size_t size, int policy) { return aclrtMalloc(out, size, policy); }
int aclrtFree(void *block) {
    ENTER;
    return used_bytes -= blocks[block], blocks.erase(block), free(block), 0;
}
int aclrtMallocHost(void **out, size_t size) { return (*out = calloc(1, size)) ? 0 : MEMORY_ALLOCATION; }
int aclrtMallocHostWithCfg(void **out, size_t size, void *) { return aclrtMallocHost(out, size); }
int aclrtFreeHost(void *block) { return free(block), 0; }
int aclrtMemcpy(void *to, size_t, const void *from, size_t size, int) {
    ENTER;
    return forbids_blocking_calls() ? CAPTURE_MODE_NOT_SUPPORT : (memmove(to, from, size), 0);
}
int aclrtMemcpyAsync(void *to, size_t, const void *from, size_t size, int, Stream *stream) {
    ENTER;
    auto copy = [=](int64_t start) { return memmove(to, from, size), start + 2000; };
    return launch(lock, stream, {"MEMCPY_ASYNC", "SDMA_SQE", copy}), 0;
}

// Streams.

int aclrtCreateStream(Stream **out) { ENTER; return *out = new_stream(), 0; }
int aclrtCreateStreamWithConfig(Stream **out, uint32_t, uint32_t) { return aclrtCreateStream(out); }
int aclrtStreamGetId(Stream *stream, int *id) { ENTER; return *id = or_default(stream)->id, 0; }
int aclrtStreamQuery(Stream *stream, int *is_busy) {
    ENTER;
    if (or_default(stream)->capture) return STREAM_CAPTURED;
    return *is_busy = !is_over(mark(lock, stream)), 0;
}
int aclrtSynchronizeStream(Stream *stream) { ENTER; return synchronize(lock, __func__, {or_default(stream)}); }
int aclrtSynchronizeStreamWithTimeout(Stream *stream, int) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice() { ENTER; return synchronize(lock, __func__, streams); }
int aclrtSynchronizeDeviceWithTimeout(int) { return aclrtSynchronizeDevice(); }

// Events. None is freed, so that a later use can be told.

int aclrtCreateEventWithFlag(Event **out, uint32_t flags) { return *out = new Event{bool(flags & TIME_LINE)}, 0; }
int aclrtCreateEventExWithFlag(Event **out, uint32_t flags) { return aclrtCreateEventWithFlag(out, flags); }
int aclrtDestroyEvent(Event *event) { ENTER; return is_captured(event), event->is_destroyed = true, 0; }
int aclrtRecordEvent(Event *event, Stream *stream) {
    ENTER;
    is_captured(event);
    event->graph = or_default(stream)->capture;
    return event->time = event->graph ? std::make_shared<int64_t>(0) : mark(lock, stream), 0;
}
int aclrtStreamWaitEvent(Stream *stream, Event *event) {
    ENTER;
    if (is_captured(event)) return or_default(stream)->capture = event->graph, 0;
    auto wait = [time = event->time](int64_t start) { return std::max(start, *time); };
    return launch(lock, stream, {"", "", wait}), 0;
}
int aclrtQueryEventStatus(Event *event, int *is_done) {
    ENTER;
    return is_captured(event) ? EVENT_CAPTURED : (*is_done = is_over(event->time), 0);
}
int aclrtSynchronizeEvent(Event *event) {
    ENTER;
    int64_t began = now_ns();
    if (is_captured(event)) return EVENT_CAPTURED;
    return wait_for(lock, Time(event->time)), add_call_to_the_profile(__func__, began), 0;
}
int aclrtEventElapsedTime(float *ms, Event *start, Event *end) {
    ENTER;
    if (is_captured(start) || is_captured(end)) return EVENT_CAPTURED;
    if (!start->is_timed || !end->is_timed) return TIMESTAMP_INVALID;
    if (!is_over(start->time) || !is_over(end->time)) return EVENT_NOT_COMPLETE;
    return *ms = (*end->time - *start->time) / 1e6, 0;
}

// Graphs. A replay runs all of a graph's tasks on one stream.

int aclmdlRICaptureBegin(Stream *stream, int mode) {
    ENTER;
    return stream->capture ? STREAM_CAPTURED : (stream->capture = new Graph{{}, mode, thread_id()}, 0);
}
int aclmdlRICaptureGetInfo(Stream *stream, int *is_active, Graph **graph) {
    ENTER;
    if (graph) *graph = or_default(stream)->capture;
    return *is_active = or_default(stream)->capture != nullptr, 0;
}
int aclmdlRICaptureEnd(Stream *stream, Graph **out) {
    ENTER;
    Graph *graph = *out = stream->capture;
    if (!graph) return STREAM_NOT_CAPTURED;
    if (graph->mode != RELAXED_MODE && graph->thread != thread_id()) return CAPTURE_WRONG_THREAD;
    for (Stream *each : streams)
        if (each->capture == graph) each->capture = nullptr;
    return 0;
}
int aclmdlRICaptureThreadExchangeMode(int *mode) { return std::swap(*mode, capture_mode), 0; }
int aclmdlRIExecuteAsync(Graph *graph, Stream *stream) {
    ENTER;
    if (or_default(stream)->capture) return STREAM_CAPTURED;
    for (const Task &task : graph->tasks) launch(lock, stream, task);
    return 0;
}
}
