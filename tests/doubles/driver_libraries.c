/* Stands in for libnvidia-ml.so.1 and libdcmi.so, with the signatures and codes of their headers.
 *
 * Device N's state is the file $DEVICE_STATES/N: its clock, NVML's reasons, uncorrected errors and
 * other tenants. A clock of -1 makes the call hang, and one of -2 crashes it. NVML numbers the
 * devices from 3 on, so that no index is right by chance. NPUs from 8 on are of the newest kind,
 * which answers only DCMI's second set of calls.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { DCMI_INVALID = -8001, DCMI_NOT_SUPPORTED = -8255, FIRST_INDEX = 3, RATED_MHZ = 1980 };
typedef struct { int clock, reasons, errors, tenants; } State;
static int is_ready;

static State state(long device) {
    State found = {RATED_MHZ, 0, 0, 0};
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld", getenv("DEVICE_STATES"), device);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%d %d %d %d", &found.clock, &found.reasons, &found.errors, &found.tenants) < 4) abort();
        fclose(file);
    }
    while (found.clock == -1) pause();
    if (found.clock == -2) abort();
    return found;
}

#define GPU state(handle - 1)
int nvmlInitWithFlags(unsigned flags) { is_ready = 1; puts("a driver may print"); return fflush(stdout); }
const char *nvmlErrorString(int code) { return "an error of the double"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "570.1"); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    if (!is_ready) return UNINITIALIZED;
    if (strlen(uuid) != 40 || strncmp(uuid, "GPU-0a1b2c3d-", 13)) return NOT_FOUND;
    *handle = 1 + atol(uuid + 28);
    return 0;
}
int nvmlDeviceGetIndex(long handle, unsigned *index) { *index = handle - 1 + FIRST_INDEX; return 0; }
int nvmlDeviceGetClockInfo(long handle, int type, unsigned *mhz) { *mhz = type <= 1 ? GPU.clock : 2619; return 0; }
int nvmlDeviceGetMaxClockInfo(long handle, int type, unsigned *mhz) { *mhz = type <= 1 ? RATED_MHZ : 2619; return 0; }
/* Drivers before 535 have only this older name. */
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long *bits) { *bits = GPU.reasons; return 0; }
/* From CUDA 14, drivers have only this newer name. */
int nvmlDeviceGetTemperatureV(long handle, struct { unsigned version, sensor; int celsius; } *asked) {
    asked->celsius = GPU.reasons & 0x60 ? 91 : 60;
    return asked->sensor || asked->version != 0x100000C ? INVALID : 0;
}
int nvmlDeviceGetUtilizationRates(long handle, unsigned *percents) { percents[0] = 97, percents[1] = 11; return 0; }
int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) { *milliwatts = 412000; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(long handle, unsigned *milliwatts) { return NOT_SUPPORTED; }
int nvmlDeviceGetTotalEccErrors(long handle, int type, int counter, unsigned long long *count) {
    *count = type == 1 && counter == 0 ? GPU.errors : 999;
    return 0;
}
/* As in a container, the ids are the host's. The first is the job's own. */
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *found) {
    unsigned room = *count;
    if (room < (*count = 1 + GPU.tenants)) return TOO_SMALL;
    for (unsigned n = 0; n < *count; n++) found[n] = (Process){5000000 + n, 1 << 30, -1, -1};
    return 0;
}

#define NPU state(2 * (card - FIRST_INDEX) + chip)
int dcmi_init(void) { is_ready = 1; return 0; }
int dcmi_get_card_id_device_id_from_logicid(int *card, int *chip, unsigned logical) {
    *card = FIRST_INDEX + logical / 2, *chip = logical % 2;
    return is_ready && logical < 8 ? 0 : DCMI_INVALID;
}
int dcmi_get_device_frequency(int card, int chip, int type, unsigned *mhz) {
    *mhz = type == 7 ? NPU.clock : RATED_MHZ;
    return type == 7 || type == 9 ? 0 : DCMI_INVALID;
}
int dcmi_get_device_temperature(int card, int chip, int *celsius) { *celsius = 55; return 0; }
int dcmi_get_device_power_info(int card, int chip, int *tenths_of_a_watt) { *tenths_of_a_watt = 3105; return 0; }
int dcmi_get_device_ecc_info(int card, int chip, int type, unsigned *words) {
    unsigned all[9] = {1, 77, NPU.errors, 777, 7};
    memcpy(words, all, sizeof all);
    return type == 2 ? 0 : DCMI_INVALID;
}
int dcmi_get_device_errorcode_v2(int card, int chip, int *count, unsigned *codes, unsigned room) {
    if ((*count = NPU.errors > 0)) codes[0] = 0x80E01801;
    return 0;
}
typedef struct { int pid; unsigned long bytes; } NpuProcess;
int dcmi_get_device_resource_info(int card, int chip, NpuProcess *found, int *count) {
    *count = 1 + NPU.tenants;
    for (int n = 0; n < *count; n++) found[n] = (NpuProcess){5000000 + n, 1 << 30};
    return 0;
}
int dcmi_get_device_health(int card, int chip, unsigned *health) { *health = NPU.errors ? 3 : 0; return 0; }
int dcmi_get_device_utilization_rate(int card, int chip, int type, unsigned *percent) {
    *percent = type == 13 ? 88 : 5;
    return 0;
}

#define NEWEST(name, ...) (id < 8 ? DCMI_NOT_SUPPORTED : dcmi_get_device_##name(FIRST_INDEX + id / 2, id % 2, __VA_ARGS__))
int dcmiv2_init(void) { return 0; }
int dcmiv2_get_device_health(int id, unsigned *health) { return NEWEST(health, health); }
int dcmiv2_get_device_frequency(int id, int type, unsigned *mhz) { return NEWEST(frequency, type, mhz); }
int dcmiv2_get_device_temperature(int id, int *celsius) { return NEWEST(temperature, celsius); }
int dcmiv2_get_device_power_info(int id, int *tenths) { return NEWEST(power_info, tenths); }
int dcmiv2_get_device_ecc_info(int id, int type, unsigned *words) { return NEWEST(ecc_info, type, words); }
int dcmiv2_get_device_utilization_rate(int id, int type, unsigned *percent) { return NEWEST(utilization_rate, type, percent); }
int dcmiv2_get_device_error_code_list(int id, int *count, unsigned *codes, unsigned room) { return NEWEST(errorcode_v2, count, codes, room); }
int dcmiv2_get_device_proc_mem_info(int id, NpuProcess *found, int *count) { return NEWEST(resource_info, found, count); }
