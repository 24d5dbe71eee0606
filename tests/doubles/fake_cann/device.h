// The device: streams whose tasks take time. A task's times are worked out as soon as all that it
// waits for is known, so no thread has to run it.
#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

constexpr int64_t UNKNOWN = INT64_MAX;
using Time = std::shared_ptr<int64_t>;
using Lock = std::unique_lock<std::mutex>;

struct Task {
    // Only a task with a name is in a profile.
    std::string name, type;
    // Takes the task's start, and gives its end, or UNKNOWN if it must be asked again.
    std::function<int64_t(int64_t)> run;
    int64_t launched = 0, thread = 0;
    bool is_profiled = false;
};

struct Graph {
    std::vector<Task> tasks;
    int mode;
    int64_t thread;
};

struct Stream {
    int id;
    std::deque<Task> waiting;
    // The ends of the tasks that are worked out and may not be over.
    std::deque<int64_t> ends;
    int64_t end = 0;
    Graph *capture = nullptr;
};

extern std::mutex &device_mutex;
extern int64_t busy_ns;
extern std::vector<Stream *> &streams;

int64_t now_ns();
int64_t thread_id();
Stream *new_stream();
Stream *or_default(Stream *stream);
void launch(Lock &lock, Stream *stream, Task task);
Time mark(Lock &lock, Stream *stream);
bool is_over(const Time &time);
void wait_for(Lock &lock, const Time &time);
void pause(Lock &lock, int64_t ns);
void keep_advancing();

// The code with which this call is to fail, or 0. It also counts the call.
int failure(const char *call);
#define ENTER Lock lock(device_mutex); if (int code = failure(__func__)) return code

bool is_profiling();
void add_to_the_profile(const Task &task, int stream, int64_t start, int64_t end);
void add_call_to_the_profile(const char *name, int64_t start);
