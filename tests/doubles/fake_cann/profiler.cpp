// CANN's half of a profile. The raw data is in a form of our own, which only our msprof reads.
#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>

#include "device.h"

enum { REPEAT_INITIALIZE = 100002, PROF_ALREADY_RUN = 100042, PROF_NOT_RUN = 100043 };

struct Range {
    std::string name;
    int64_t start, thread;
};

static std::string &root = *new std::string, &folder = *new std::string, &rows = *new std::string;
static auto &ranges = *new std::map<uint64_t, Range>;
static bool is_started;

bool is_profiling() { return is_started; }

static void add(const std::string &name, const std::string &type, std::vector<int64_t> numbers) {
    if (!is_started) return;
    for (int64_t number : numbers) rows += std::to_string(number) + "\t";
    rows += type + "\t" + name + "\n";
}

void add_to_the_profile(const Task &task, int stream, int64_t start, int64_t end) {
    add(task.name, task.type, {start, end, task.thread, task.launched, stream});
}

void add_call_to_the_profile(const char *name, int64_t start) {
    add(name, "call", {start, now_ns(), thread_id(), 0, 0});
}

static void write(const std::filesystem::path &path, const std::string &text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
}

extern "C" {

int aclprofInit(const char *path, size_t length) {
    ENTER;
    return root.empty() ? root.assign(path, length), 0 : REPEAT_INITIALIZE;
}
int aclprofStart(void *) {
    ENTER;
    if (root.empty() || is_started) return is_started ? PROF_ALREADY_RUN : PROF_NOT_RUN;
    auto epoch_us = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    std::string raw_ns = std::to_string(now_ns());
    folder = root + "/PROF_000001_" + raw_ns + "_FAKE", rows.clear(), is_started = true;
    write(folder + "/host/start_info", "{\"collectionTimeBegin\": \"" + std::to_string(epoch_us) +
                                           "\", \"clockMonotonicRaw\": \"" + raw_ns + "\"}");
    return 0;
}
int aclprofStop(void *) {
    ENTER;
    return is_started ? write(folder + "/device_0/data/tasks", rows), is_started = false, 0 : PROF_NOT_RUN;
}
int aclprofFinalize() {
    ENTER;
    return root.empty() ? PROF_NOT_RUN : (root.clear(), is_started = false, 0);
}
int aclopStartDumpArgs(uint32_t, const char *path) { return write(std::string(path) + "/Add.json", "{}"), 0; }

uint64_t mstxRangeStartA(const char *name, Stream *) {
    Lock lock(device_mutex);
    static uint64_t count;
    return ranges[++count] = {name, now_ns(), thread_id()}, count;
}
void mstxRangeEnd(uint64_t number) {
    Lock lock(device_mutex);
    if (auto range = ranges.extract(number))
        add(range.mapped().name, "mstx", {range.mapped().start, now_ns(), range.mapped().thread, 0, 0});
}
uint64_t mstxDomainRangeStartA(void *, const char *name, Stream *stream) { return mstxRangeStartA(name, stream); }
void mstxDomainRangeEnd(void *, uint64_t number) { mstxRangeEnd(number); }
}
