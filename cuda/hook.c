// Defines the driver calls that graphpool takes over, for whatever this is linked into.
//
// They are in C to be hidden. A hidden definition binds that program's or library's own calls at link
// time, and nobody else's. An exported one, which is all that Rust can make, would lose to the driver's
// in a library that is loaded after the driver.

#include <stddef.h>

typedef unsigned long long address;

#pragma GCC visibility push(hidden)

int graphpool_hook_allocate(address* result, size_t bytes, void* stream);
int graphpool_hook_free(address block, void* stream);
int graphpool_hook_upload(address to, const void* from, size_t bytes, void* stream);
int graphpool_hook_destroy_stream(void* stream);

int cuMemAllocAsync(address* result, size_t bytes, void* stream) {
  return graphpool_hook_allocate(result, bytes, stream);
}

int cuMemFreeAsync(address block, void* stream) { return graphpool_hook_free(block, stream); }

int cuMemcpyHtoDAsync_v2(address to, const void* from, size_t bytes, void* stream) {
  return graphpool_hook_upload(to, from, bytes, stream);
}

int cuStreamDestroy_v2(void* stream) { return graphpool_hook_destroy_stream(stream); }

#pragma GCC visibility pop
