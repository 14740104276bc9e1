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
static uint64_t segment;
int cuMemAlloc_v2(uint64_t* start, size_t bytes) { return *start = segment = (uint64_t)aligned_alloc(512, bytes), 0; }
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

// A captured graph is made up, around the block at the start of the latest segment.
enum { KERNEL = 0, MEMSET = 2, MEMORY_OPERATIONS = 12, CONDITIONAL = 13, TEXTURE = 5, PINNED = 0x7000000 };

typedef struct {
  int kind;
  unsigned char parameter[12];
  size_t size;
  uint64_t operation[6];
} Node;

static Node made_up[2];

static Node kernel(uint64_t value, size_t offset) {
  Node node = {KERNEL, .size = offset + 8};
  return memcpy(node.parameter + offset, &value, 8), node;
}

int cuGraphGetNodes(uint64_t graph, Node** nodes, size_t* count) {
  *count = 1;
  if (is_case("packed")) made_up[0] = kernel(segment, 3);
  else if (is_case("texture")) made_up[0] = kernel(TEXTURE, 0);
  else if (is_case("memory_operation")) made_up[0] = (Node){MEMORY_OPERATIONS, .operation = {2, segment, 1}};
  else if (is_case("pinned")) made_up[0] = kernel(PINNED, 0), made_up[1] = (Node){MEMSET}, *count = 2;
  else if (is_case("unread")) made_up[0] = (Node){CONDITIONAL}, made_up[1] = (Node){FUTURE}, *count = 2;
  else *count = 0;
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &made_up[i];
  return 0;
}
int cuGraphNodeGetType(Node* node, int* kind) { return *kind = node->kind, 0; }
int cuGraphKernelNodeGetParams_v2(Node* node, void** answer) {
  static void* parameters[1];
  return parameters[0] = node->parameter, answer[0] = node, answer[5] = parameters, 0;
}
int cuFuncGetName(const char** name) { return *name = "made_up", 0; }
int cuFuncGetParamInfo(Node* node, size_t index, size_t* offset, size_t* size) {
  return *offset = 0, *size = node->size, index == 0 ? 0 : INVALID_VALUE;
}
int cuGraphMemsetNodeGetParams(Node* node, uint64_t* answer) { return answer[0] = PINNED + 64, 0; }
int cuGraphBatchMemOpNodeGetParams(Node* node, uint64_t* answer) {
  return answer[1] = 1, answer[2] = (uint64_t)node->operation, 0;
}
int cuTexObjectGetResourceDesc(uint64_t* resource, uint64_t texture) {
  return resource[0] = 2, resource[1] = segment, texture == TEXTURE ? 0 : INVALID_VALUE;
}
int cuPointerGetAttributes(unsigned count, int* attributes, unsigned** values, uint64_t address) {
  return *values[0] = address / 4096 == PINNED / 4096, 0;
}
