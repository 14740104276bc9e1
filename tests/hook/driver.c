// Enough of a CUDA driver to allocate from. It prints the calls that the hook takes over.
// scripts/check-hook.sh adds every other call, as one that succeeds and does nothing.

#include <stdio.h>
#include <stdlib.h>

#define CONTEXT ((void*)0x100)
#define STREAM ((void*)0x200)
#define MEMORY_POOLS_SUPPORTED 115

static int say(const char* call) {
  printf("driver: %s\n", call);
  return fflush(stdout);
}

int cuMemAllocAsync(void** result, size_t bytes) { return *result = malloc(bytes), say("allocate"); }
int cuMemFreeAsync(void) { return say("free"); }
int cuMemcpyHtoDAsync_v2(void) { return say("upload"); }
int cuStreamDestroy_v2(void) { return say("destroy"); }

int cuMemAlloc_v2(void** result, size_t bytes) { return *result = aligned_alloc(512, bytes), 0; }
int cuDeviceGet(int* device) { return *device = 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = 1 << 30, 0; }
int cuDeviceGetAttribute(int* value, int name) { return *value = name == MEMORY_POOLS_SUPPORTED, 0; }
int cuDevicePrimaryCtxRetain(void** context) { return *context = CONTEXT, 0; }
int cuCtxGetCurrent(void** context) { return *context = CONTEXT, 0; }
int cuStreamGetCtx(void* stream, void** context) { return *context = CONTEXT, stream != STREAM; }
int cuStreamCreate(void** stream) { return *stream = STREAM, 0; }
