/* A stand-in for NVML, with a T4 and an A100. TAG ends their UUIDs, since agents claim cards across the whole machine.
 * $NVIDIA_FAULT gives it a version mismatch, a lost or forbidden first card, or a sliced second one.
 * So does a file of that name in the folder WORK, for as long as it is there, and one named `hung` stops its answers.
 * There too, `gpu0` holds a load, and the pid of a process on the first card, which `draws` too if that file gives its
 * megabytes. `looks` gets a byte each time that processes are asked for. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
typedef struct { const char *uuid, *name; unsigned long long mebibytes; } Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
static Device cards[] = {{"GPU-1a" TAG, "Tesla T4", 15360}, {"GPU-2a" TAG, "NVIDIA A100-SXM4-80GB", 81920}};
static Device slices[7] = {
    [0] = {"MIG-3a" TAG, "NVIDIA A100-SXM4-80GB MIG 3g.40gb", 40192},
    [4] = {"MIG-4a" TAG, "NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9728},
};
static int has(const char *fault) {
    char file[sizeof WORK + 16];
    snprintf(file, sizeof file, WORK "/%s", fault);
    return !access(file, F_OK) || (getenv("NVIDIA_FAULT") && !strcmp(getenv("NVIDIA_FAULT"), fault));
}
int nvmlInit_v2(void) { return has("mismatch") ? VERSION_MISMATCH : OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.82"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    while (has("hung")) usleep(10000);
    *count = 2;
    return OK;
}
int nvmlDeviceGetMinorNumber(Device *device, unsigned *minor) { *minor = device == cards; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    *device = &cards[index];
    return index > 0 ? OK : has("lost") ? GPU_IS_LOST : has("forbidden") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetName(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->name); return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->uuid); return OK; }
int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) { memory->total = device->mebibytes << 20, memory->used = 1 << 30; return OK; }
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory2 *memory) { memory->total = device->mebibytes << 20, memory->used = 1 << 30; return OK; }
int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = has("sliced");
    return device == cards ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **slice) {
    *slice = &slices[index];
    return slices[index].uuid ? OK : NOT_FOUND;
}

typedef struct { unsigned gpu, memory; } Rates;
typedef struct { unsigned pid; unsigned long long memory; unsigned instances[2]; } Computing;
static int is_in_use(Device *device, unsigned *load, unsigned *pid) {
    FILE *file = device == cards ? fopen(WORK "/gpu0", "r") : NULL;
    int found = file && fscanf(file, "%u %u", load, pid) == 2;
    if (file) fclose(file);
    return found;
}
int nvmlDeviceGetUtilizationRates(Device *device, Rates *rates) {
    unsigned pid;
    if (!is_in_use(device, &rates->gpu, &pid)) rates->gpu = 0;
    return OK;
}
static int list(Device *device, unsigned *count, Computing *processes) {
    unsigned load, pid, room = *count;
    unsigned long long mebibytes = 0;
    FILE *draws = fopen(WORK "/draws", "r");
    if (draws) fscanf(draws, "%llu", &mebibytes), fclose(draws);
    *count = is_in_use(device, &load, &pid);
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) *processes = (Computing){pid, mebibytes << 20};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Computing *processes) {
    FILE *looks = fopen(WORK "/looks", "a");
    if (looks) fputc('.', looks), fclose(looks);
    return list(device, count, processes);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, Computing *processes) {
    return list(has("draws") ? device : NULL, count, processes);
}
