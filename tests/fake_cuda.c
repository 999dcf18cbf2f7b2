/* A stand-in for CUDA's driver: a T4, a P100 and a MIG instance of an A100, in the order of CUDA_VISIBLE_DEVICES. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct { const char *name; int major, minor; size_t gib; } cards[] = {
    {"Tesla T4", 7, 5, 15}, {"Tesla P100", 6, 0, 16}, {"A100 MIG 7g.40gb", 8, 0, 40}};
static size_t current;

static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1,2"; }

int cuInit(unsigned flags) { return *visible() ? 0 : 100; }
int cuDeviceGetCount(int *count) { return *count = (strlen(visible()) + 1) / 2, 0; }
int cuDeviceGet(int *device, int number) { return *device = visible()[2 * number] - '0', 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "%s", cards[device].name), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    return *value = which == 75 ? cards[device].major : cards[device].minor, which != 75 && which != 76;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = cards[device].gib << 30, 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { return *context = (size_t)(device + 1) << 40, 0; }
int cuCtxSetCurrent(size_t context) { return current = context >> 40, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    if (!current) return 201;
    return *total = cards[current - 1].gib << 30, *free = *total - (400 << 20), 0;
}
