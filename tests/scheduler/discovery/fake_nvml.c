/* A libnvidia-ml.so.1 that knows nothing: it looks every answer up in the file $FAKE_NVML.
 *
 * Each line is "FUNCTION HANDLE ARGUMENT STATUS HEX", and HEX is copied to the caller. The file is
 * read at each call, so a test can change the machine under a running daemon. fake_nvml.py writes it.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -1, CRASH = -2 };
enum { NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10 };

static int look_up(const char *function, size_t handle, unsigned argument, void *out)
{
    const char *path = getenv("FAKE_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file)
        return DRIVER_NOT_LOADED;
    char key[128], *line = NULL, *hex;
    size_t capacity = 0, length = snprintf(key, sizeof key, "%s %zu %u ", function, handle, argument);
    int status = NOT_SUPPORTED;
    while (getline(&line, &capacity, file) > 0) {
        if (strncmp(line, key, length) != 0)
            continue;
        status = strtol(line + length, &hex, 10);
        for (hex++; *hex != '\n'; hex += 2)
            sscanf(hex, "%2hhx", (unsigned char *)out++);
        break;
    }
    free(line);
    fclose(file);
    return status;
}

static int answer(const char *function, size_t handle, unsigned argument, void *out)
{
    int status;
    while ((status = look_up(function, handle, argument, out)) == HANG)
        usleep(100000);
    if (status == CRASH)
        raise(SIGKILL); /* unlike SIGSEGV, it leaves no core file */
    return status;
}

/* An array: argument 0 gives its length, and argument 1 the length again and then the items. */
static int list(const char *function, size_t device, unsigned *count, void *out, size_t item_size)
{
    if (!out) {
        int status = answer(function, device, 0, count);
        return status || !*count ? status : INSUFFICIENT_SIZE;
    }
    unsigned whole[4096] = {0};
    int status = answer(function, device, 1, whole);
    *count = whole[0];
    memcpy(out, whole + 1, *count * item_size);
    return status;
}

#define GET(name) int name(size_t device, void *out) { return answer(#name, device, 0, out); }
#define GET_NTH(name) \
    int name(size_t device, unsigned n, void *out) { return answer(#name, device, n, out); }

#define GET_PROCESSES(name) \
    int name(size_t device, unsigned *n, void *out) { return list(#name, device, n, out, 24); }

int nvmlInitWithFlags(unsigned flags) { return answer(__func__, 0, 0, NULL); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int status) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out) { return answer(__func__, 0, 0, out); }
int nvmlDeviceGetCount_v2(void *out) { return answer(__func__, 0, 0, out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, void *out) { return answer(__func__, 0, n, out); }

GET(nvmlDeviceGetName)
GET(nvmlDeviceGetUUID)
GET(nvmlDeviceGetPciInfo_v3)
GET(nvmlDeviceGetMinorNumber)
GET(nvmlDeviceGetMemoryInfo)
GET(nvmlDeviceGetComputeMode)
GET(nvmlDeviceGetMaxMigDeviceCount)
GET(nvmlDeviceGetGpuInstanceId)
GET(nvmlDeviceGetComputeInstanceId)
GET(nvmlDeviceGetAttributes_v2)
GET(nvmlDeviceGetUtilizationRates)
GET_PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3)
GET_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3)
GET_PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2)
GET_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2)
GET_NTH(nvmlDeviceGetMigDeviceHandleByIndex)
GET_NTH(nvmlDeviceGetNvLinkState)
GET_NTH(nvmlDeviceGetNvLinkVersion)
GET_NTH(nvmlDeviceGetNvLinkRemotePciInfo_v2)
GET_NTH(nvmlDeviceGetNvLinkRemoteDeviceType)

int nvmlDeviceGetCpuAffinity(size_t device, unsigned words, void *out)
{
    return answer(__func__, device, 0, out);
}

int nvmlDeviceGetMigMode(size_t device, void *current, void *pending)
{
    answer(__func__, device, 1, pending);
    return answer(__func__, device, 0, current);
}

int nvmlDeviceGetProcessUtilization(size_t device, void *out, unsigned *count)
{
    return list(__func__, device, count, out, 32);
}

static unsigned next_event; /* Events from before the set was made are not replayed. */

int nvmlEventSetCreate(size_t *set)
{
    *set = 1;
    return answer(__func__, 0, 0, &next_event);
}

int nvmlDeviceRegisterEvents(size_t device) { return answer(__func__, device, 0, NULL); }

int nvmlEventSetWait_v2(size_t set, void *event, unsigned milliseconds)
{
    for (unsigned waited = 0; waited < milliseconds; waited += 50, usleep(50000))
        if (answer(__func__, 0, next_event, event) == 0) {
            next_event++;
            return 0;
        }
    return TIMEOUT;
}

int nvmlDeviceGetFieldValues(size_t device, int count, unsigned *first_field)
{
    return answer(__func__, device, *first_field, first_field);
}
