#include "device.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <map>
#include <thread>

// None is ever destroyed, since torch_npu still calls in while the process exits.
std::mutex &device_mutex = *new std::mutex;
std::vector<Stream *> &streams = *new std::vector<Stream *>;
int64_t busy_ns;

static constexpr size_t QUEUE_DEPTH = 2048;
static constexpr int64_t ASK_AGAIN_NS = 200'000;
static bool is_held;

struct Call { int count, code, failures; };
static auto &calls = *new std::map<std::string, Call>;

static const int unlocks_in_a_child = pthread_atfork(
    [] { device_mutex.lock(); }, [] { device_mutex.unlock(); }, [] { device_mutex.unlock(); });

int64_t now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_RAW, &time);  // torch_npu's profiler goes by this clock.
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

int64_t thread_id() { return syscall(SYS_gettid); }

int failure(const char *name) {
    Call &call = calls[name];
    call.count++;
    return call.failures && call.failures-- ? call.code : 0;
}

Stream *new_stream() {
    streams.push_back(new Stream{int(streams.size())});
    return streams.back();
}

Stream *or_default(Stream *stream) {
    static Stream *first = new_stream();
    return stream ? stream : first;
}

static bool advance(Stream &stream) {
    bool has_moved = false;
    while (!stream.waiting.empty()) {
        Task &task = stream.waiting.front();
        int64_t start = std::max(stream.end, task.launched), end = task.run(start);
        if (end == UNKNOWN) break;
        if (task.is_profiled) add_to_the_profile(task, stream.id, start, end);
        stream.ends.push_back(stream.end = end);
        stream.waiting.pop_front();
        has_moved = true;
    }
    return has_moved;
}

static void advance_all() {
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (Stream *stream : streams) has_moved |= advance(*stream);
    }
}

// Another rank may wait for a collective that is queued here while this host sleeps.
void keep_advancing() {
    static std::once_flag once;
    std::call_once(once, [] {
        std::thread([] {
            for (Lock lock(device_mutex);; pause(lock, 10 * ASK_AGAIN_NS)) {}
        }).detach();
    });
}

// A wait sleeps, as CANN's does.
void pause(Lock &lock, int64_t ns) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::nanoseconds(ns));
    lock.lock();
    advance_all();
}

void launch(Lock &lock, Stream *stream, Task task) {
    stream = or_default(stream);
    if (stream->capture) return stream->capture->tasks.push_back(task);
    for (;; pause(lock, ASK_AGAIN_NS)) {
        while (!stream->ends.empty() && stream->ends.front() <= now_ns()) stream->ends.pop_front();
        if (stream->ends.size() + stream->waiting.size() < QUEUE_DEPTH) break;
    }
    task.launched = now_ns(), task.thread = thread_id();
    task.is_profiled = is_profiling() && !task.name.empty();
    stream->waiting.push_back(std::move(task));
    advance(*stream);
}

Time mark(Lock &lock, Stream *stream) {
    Time time = std::make_shared<int64_t>(UNKNOWN);
    launch(lock, stream, {"", "", [time](int64_t start) { return *time = start; }});
    return time;
}

bool is_over(const Time &time) {
    if (*time == UNKNOWN) advance_all();
    return *time <= now_ns();
}

void wait_for(Lock &lock, const Time &time) {
    while (!is_over(time)) pause(lock, *time == UNKNOWN ? ASK_AGAIN_NS : *time - now_ns());
}

// These are for the tests.
extern "C" {

int64_t fake_busy_ns() {
    Lock lock(device_mutex);
    int64_t booked_ahead = 0;
    for (Stream *stream : streams) booked_ahead = std::max(booked_ahead, stream->end - now_ns());
    return busy_ns - booked_ahead;
}

int fake_count(const char *name) {
    Lock lock(device_mutex);
    return calls[name].count;
}

void fake_fail(const char *name, int code, int times) {
    Lock lock(device_mutex);
    calls[name].code = code, calls[name].failures = times;
}

// While it is held, a stream of its own has a task that never ends, like a receive posted ahead.
void fake_hold(int on) {
    Lock lock(device_mutex);
    static Stream *stream = new_stream();
    is_held = on;
    if (on) launch(lock, stream, {"", "", [](int64_t) { return is_held ? UNKNOWN : now_ns(); }});
}
}
