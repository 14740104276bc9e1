// The way to graphpool. The adapter has no copy of its own, and is handed its host's functions.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <memory>

#include "../graphpool.h"

namespace graphpool {

#define GRAPHPOOL_FUNCTIONS(X)                                                              \
    X(allocate) X(checkpoint_release) X(checkpoint_restore) X(checkpoint_take) X(describe)  \
    X(expect_unrecorded_uses) X(free) X(get_stats) X(last_error) X(pool_check_live)         \
    X(pool_create_with_id) X(pool_release) X(record_stream) X(reset_peaks) X(scope_abandon) \
    X(scope_filter) X(set_context_source) X(set_history) X(set_history_note) X(set_limit)   \
    X(stream_wrap) X(trim) X(trim_released_pools) X(visit_snapshot)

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
