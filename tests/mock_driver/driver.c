// A CUDA driver that runs nothing, for what a real one cannot be made to do.
// MOCK_CASE, the name of the running test, chooses how it behaves.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(name) int name(void) { return 0; }

enum { INVALID_VALUE = 1, JIT_COMPILER_NOT_FOUND = 221, JIT_COMPILATION_DISABLED = 223, FUTURE = 950 };

static int is_case(const char* words) { return strstr(getenv("MOCK_CASE"), words) != NULL; }

int cuInit(void) { return is_case("code_from_opening") ? FUTURE : 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorString(int code, const char** text) { return *text = "a newer error", 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = 1 << 30, 0; }
int cuDevicePrimaryCtxRetain(uint64_t* context) { return *context = 0x100, 0; }
int cuCtxGetCurrent(uint64_t* context) { return *context = 0x100, 0; }
int cuStreamCreate(uint64_t* stream) {
  static uint64_t last = 0x200;
  return *stream = ++last, 0;
}
int cuStreamSynchronize(void) { return is_case("code_from_a_later_call") ? FUTURE : 0; }
int cuMemAlloc_v2(void** start, size_t bytes) { return *start = aligned_alloc(512, bytes), 0; }
int cuModuleLoadData(void) {
  return is_case("compiler_is_absent") ? JIT_COMPILER_NOT_FOUND : JIT_COMPILATION_DISABLED;
}

SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphRetainUserObject)
SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuUserObjectCreate)

static uint64_t capturing;

int cuStreamBeginCapture_v2(uint64_t stream) { return capturing = stream, 0; }
int cuStreamEndCapture(uint64_t stream, uint64_t* graph) { return capturing = 0, *graph = 0x300, 0; }
int cuStreamIsCapturing(uint64_t stream, int* status) {
  return *status = is_case("capture_status") ? 77 : stream == capturing, 0;
}
int cuStreamGetCaptureInfo_v2(uint64_t stream, int* status, uint64_t* id, uint64_t* graph) {
  return *id = 1, *graph = 0x300, cuStreamIsCapturing(stream, status);
}
int cuGraphInstantiateWithFlags(uint64_t* executable, uint64_t graph, uint64_t flags) {
  printf("instantiated with flags %d\n", (int)flags);
  return *executable = 0x400, fflush(stdout);
}

int cuGraphGetNodes(uint64_t graph, void** nodes, size_t* count) { return *count = 0, 0; }
