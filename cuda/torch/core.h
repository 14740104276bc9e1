// The way to graphpool. The adapter has no copy of its own, and is handed its host's functions.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <memory>

#include "../graphpool.h"
#include "functions.h"

namespace graphpool {

struct Core {
#define X(name) decltype(&graphpool_##name) name = nullptr;
    GRAPHPOOL_FUNCTIONS(X)
#undef X

    static Core load(decltype(&graphpool_lookup) lookup) {
        Core core;
#define X(name)                                                                                   \
    core.name = reinterpret_cast<decltype(name)>(const_cast<void *>(lookup("graphpool_" #name))); \
    TORCH_CHECK(core.name, "this graphpool is older than the adapter: it has no "                 \
                           "graphpool_" #name);
        GRAPHPOOL_FUNCTIONS(X)
#undef X
        return core;
    }
};

inline Core core;

inline void check(graphpool_status status) {
    TORCH_CHECK(status == GRAPHPOOL_STATUS_OK, "graphpool: ", core.last_error());
}

// For what runs in a destructor.
inline void warn(graphpool_status status) {
    if (C10_UNLIKELY(status != GRAPHPOOL_STATUS_OK)) TORCH_WARN("graphpool: ", core.last_error());
}

[[noreturn]] inline void unsupported(const char *feature) {
    C10_THROW_ERROR(NotImplementedError, c10::str("graphpool does not support ", feature));
}

template <typename Handle>
using Owned = std::unique_ptr<Handle, graphpool_status (*)(Handle *)>;

inline uint64_t address_of(const void *pointer) { return reinterpret_cast<uint64_t>(pointer); }

inline void *pointer_to(uint64_t address) { return reinterpret_cast<void *>(address); }

}  // namespace graphpool
