// For a C or C++ program that links libgraphpool_torch.so. See docs/libtorch.md.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Given `graphpool_lookup`, makes that copy of graphpool libtorch's CUDA allocator. Returns null,
// or else why not, in a string that lasts until this thread's next call.
__attribute__((visibility("default"))) const char *graphpool_torch_install(
    const void *(*lookup)(const char *));

#ifdef __cplusplus
}
#endif
