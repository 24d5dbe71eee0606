// HCCL between processes on this host. A collective ends when every rank's stream has reached it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "device.h"

// Larger tensors hold what kernels have left, which is nothing. Small ones hold sizes and flags.
static constexpr size_t MOST_BYTES = 4096, MOST_RANKS = 4, SLOTS = 2;
static constexpr int64_t TRANSFER_NS = 50'000;
// By HcclDataType.
static constexpr size_t HCCL_ITEM_BYTES[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
enum { INT32 = 2, FP32 = 4, INT64 = 5, SUM = 0, MAX = 2 };

struct Arrival {
    std::atomic<int64_t> number;
    int64_t time;
    char name[32], data[MOST_BYTES];
};
using Arrivals = Arrival[MOST_RANKS];
struct Shared {
    std::atomic<uint32_t> joined;
    // No rank can be two collectives ahead of another.
    Arrivals slots[SLOTS];
};
struct Communicator {
    Shared *shared;
    uint32_t size, rank;
    int64_t finished = 0;
};

static int collective(Lock &lock, const char *name, Communicator *group, Stream *stream, void *sent,
                      size_t bytes, std::function<void(Arrivals &)> deliver) {
    auto run = [=](int64_t start) {
        int64_t number = group->finished + 1, last = start;
        Arrivals &all = group->shared->slots[number % SLOTS];
        if (Arrival &own = all[group->rank]; own.number != number) {
            strcpy(own.name, name);
            if (bytes <= MOST_BYTES) memcpy(own.data, sent, bytes);
            own.time = start, own.number = number;
        }
        for (uint32_t rank = 0; rank < group->size; rank++) {
            if (all[rank].number != number || strcmp(all[rank].name, name)) return UNKNOWN;
            last = std::max(last, all[rank].time);
        }
        if (bytes <= MOST_BYTES) deliver(all);
        return group->finished++, last + TRANSFER_NS;
    };
    return launch(lock, stream, {name, "HCCL", run}), 0;
}

template <typename T> static void reduce(Arrivals &all, uint32_t ranks, T *out, size_t count, int how) {
    for (size_t index = 0; index < count; index++) {
        out[index] = reinterpret_cast<T *>(all[0].data)[index];
        for (uint32_t rank = 1; rank < ranks; rank++) {
            T value = reinterpret_cast<T *>(all[rank].data)[index], &total = out[index];
            total = how == SUM ? total + value : how == MAX ? std::max(total, value) : std::min(total, value);
        }
    }
}

extern "C" {

int HcclGetRootInfo(char *name) { return sprintf(name, "/fake-hccl-%d-%ld", getpid(), now_ns()), 0; }

int HcclCommInitRootInfo(uint32_t size, const char *name, uint32_t rank, Communicator **out) {
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (size > MOST_RANKS || ftruncate(file, sizeof(Shared))) return 1;
    auto shared = static_cast<Shared *>(mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    if (++shared->joined == size) shm_unlink(name);
    while (shared->joined < size) usleep(1000);
    return keep_advancing(), *out = new Communicator{shared, size, rank}, 0;
}
int HcclCommInitRootInfoConfig(uint32_t size, const char *name, uint32_t rank, void *, Communicator **out) {
    return HcclCommInitRootInfo(size, name, rank, out);
}
int HcclGetCommName(Communicator *, char *name) { return strcpy(name, "group_name_0"), 0; }
int HcclGetCommAsyncError(Communicator *, int *error) {
    Lock lock(device_mutex);
    return *error = failure(__func__), 0;
}

int HcclAllReduce(void *from, void *to, uint64_t count, int type, int how, Communicator *group, Stream *stream) {
    ENTER;
    return collective(lock, "hcom_allReduce", group, stream, from, count * HCCL_ITEM_BYTES[type], [=](Arrivals &all) {
        if (type == FP32) reduce(all, group->size, static_cast<float *>(to), count, how);
        if (type == INT32) reduce(all, group->size, static_cast<int32_t *>(to), count, how);
        if (type == INT64) reduce(all, group->size, static_cast<int64_t *>(to), count, how);
    });
}
int HcclBroadcast(void *data, uint64_t count, int type, uint32_t root, Communicator *group, Stream *stream) {
    ENTER;
    size_t bytes = count * HCCL_ITEM_BYTES[type];
    return collective(lock, "hcom_broadcast", group, stream, data, bytes, [=](Arrivals &all) {
        memcpy(data, all[root].data, bytes);
    });
}
int HcclAllGather(void *from, char *to, uint64_t count, int type, Communicator *group, Stream *stream) {
    ENTER;
    size_t bytes = count * HCCL_ITEM_BYTES[type];
    return collective(lock, "hcom_allGather", group, stream, from, bytes, [=](Arrivals &all) {
        for (uint32_t rank = 0; rank < group->size; rank++) memcpy(to + rank * bytes, all[rank].data, bytes);
    });
}
}
