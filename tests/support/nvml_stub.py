"""A small C library in place of the NVIDIA driver's, for the real `pynvml` to call.

`build(compiler, folder)` gives the variables that make a new process load it. More variables
choose what it does:

    NVML_STUB_GPUS=2        how many GPUs there are (1)
    NVML_STUB_INIT_ERROR=9  what starting it returns
    NVML_STUB_PID=123       a process on both the compute and the graphics list
    NVML_STUB_PID_GPU=1     the one GPU that lists it (all)
    NVML_STUB_USED_MIB=900  memory in use, of 16,384 (4,096)
    NVML_STUB_THROTTLE=64   the bits of the throttle reasons (0)
    NVML_STUB_XID=79        reported once, on the last GPU
    NVML_STUB_PID_MIG=1     the MIG instance of that process (none)
    NVML_STUB_XID_MIG=2     the MIG instance of that Xid (none)
    NVML_STUB_UNSUPPORTED=1 only the device's name and memory are known
    NVML_STUB_LOST=1        the GPU has fallen off the bus
    NVML_STUB_HANG=init     or `memory`: the call that never returns
"""

import subprocess

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { OK = 0, NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
#define MIB (1ULL << 20)

static long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}
static void hang_in(const char *call) {
    const char *chosen = getenv("NVML_STUB_HANG");
    while (chosen && !strcmp(chosen, call)) sleep(1000);
}
static int optional(void) {
    if (setting("NVML_STUB_LOST", 0)) return LOST;
    return setting("NVML_STUB_UNSUPPORTED", 0) ? NOT_SUPPORTED : OK;
}

/* A device's handle is its index plus one. */
int nvmlInitWithFlags(int flags) { hang_in("init"); return setting("NVML_STUB_INIT_ERROR", OK); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stub error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("NVML_STUB_GPUS", 1); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return OK; }
int nvmlDeviceGetIndex(long device, unsigned *index) { *index = device - 1; return OK; }
int nvmlDeviceGetName(long device, char *text, unsigned size) {
    snprintf(text, size, "Stub GPU");
    return OK;
}
int nvmlDeviceGetUUID(long device, char *text, unsigned size) {
    snprintf(text, size, "GPU-stub-%ld", device - 1);
    return OK;
}
int nvmlDeviceGetMemoryInfo(long device, u64 *memory) {
    hang_in("memory");
    memory[0] = 16384 * MIB;
    memory[2] = setting("NVML_STUB_USED_MIB", 4096) * MIB;
    memory[1] = memory[0] - memory[2];
    return setting("NVML_STUB_LOST", 0) ? LOST : OK;
}
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) {
    rates[0] = 70 + device, rates[1] = 5;
    return optional();
}
int nvmlDeviceGetPowerUsage(long device, unsigned *milliwatts) {
    *milliwatts = 250500;
    return optional();
}
/* Only the older names of these two, as in most installed drivers. */
int nvmlDeviceGetTemperature(long device, int sensor, unsigned *degrees) {
    *degrees = 61;
    return optional();
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long device, u64 *reasons) {
    *reasons = setting("NVML_STUB_THROTTLE", 0);
    return optional();
}

struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };
static int list(long device, unsigned *count, struct process *processes, u64 memory) {
    int is_here = setting("NVML_STUB_PID_GPU", device - 1) == device - 1;
    unsigned pid = is_here ? setting("NVML_STUB_PID", 0) : 0;
    if (optional()) return optional();
    *count = pid != 0;
    if (pid && !processes) return TOO_SMALL;
    unsigned instance = setting("NVML_STUB_PID_MIG", -1);
    if (pid) processes[0] = (struct process){pid, memory, instance, instance == -1 ? -1 : 0};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, void *processes) {
    return list(device, count, processes, 512 * MIB);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(long device, unsigned *count, void *processes) {
    return list(device, count, processes, -1); /* "not available" */
}

struct event { long device; u64 type, data; unsigned gpu_instance, compute_instance; };
int nvmlEventSetCreate(long *set) { *set = 1; return optional(); }
int nvmlDeviceRegisterEvents(long device, u64 types, long set) { return optional(); }
int nvmlEventSetWait_v2(long set, struct event *event, unsigned milliseconds) {
    static int is_reported;
    long xid = setting("NVML_STUB_XID", 0);
    if (!xid || is_reported++) return TIMEOUT;
    unsigned instance = setting("NVML_STUB_XID_MIG", -1), compute = instance == -1 ? -1 : 0;
    *event = (struct event){setting("NVML_STUB_GPUS", 1), 8, xid, instance, compute};
    return OK;
}
"""


def build(compiler, folder):
    """The environment variables under which a new process finds the library."""
    source, name = folder / "nvml.c", "libnvidia-ml.so.1"
    source.write_text(SOURCE)
    command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source]
    subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
