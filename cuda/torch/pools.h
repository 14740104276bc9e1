// libtorch names a pool by an id and counts its users. graphpool has handles.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "core.h"

namespace graphpool {

using PoolKey = std::pair<c10::DeviceIndex, c10::MempoolId_t>;

class Pools {
public:
    // Makes the pool if it has no user.
    void add_user(PoolKey key) {
        std::lock_guard lock(mutex_);
        if (!pools_.count(key)) {
            graphpool_pool *pool;
            check(core.pool_create_with_id(key.first, key.second.first, key.second.second, &pool));
            pools_[key].handle.reset(pool, core.pool_release);
        }
        pools_[key].users++;
    }

    void remove_user(PoolKey key) {
        decltype(pools_)::node_type unused;
        std::lock_guard lock(mutex_);
        if (--at(key).users > 0) return;
        unused = pools_.extract(key);
        released_.insert(key.first);
    }

    // Whether a pool of `device` has lost its last user since this was last true, and no capture
    // can be open.
    bool take_released(c10::DeviceIndex device) {
        std::lock_guard lock(mutex_);
        auto has_scope = [](const auto &entry) { return bool(entry.second.scope); };
        return std::none_of(pools_.begin(), pools_.end(), has_scope) && released_.erase(device) > 0;
    }

    int users(PoolKey key) {
        std::lock_guard lock(mutex_);
        return at(key).users;
    }

    std::shared_ptr<graphpool_pool> handle(PoolKey key) {
        std::lock_guard lock(mutex_);
        return at(key).handle;
    }

    // The scope counts as a user, which outlasts it.
    void begin_scope(PoolKey key, std::function<bool(cudaStream_t)> filter) {
        using Filter = decltype(filter);
        auto destroy = [](void *filter) { delete static_cast<Filter *>(filter); };
        auto accepts = [](void *filter, void *stream) {
            try {
                return (*static_cast<Filter *>(filter))(static_cast<cudaStream_t>(stream));
            } catch (...) {
                thrown_ = std::current_exception();
                return false;
            }
        };
        add_user(key);
        auto pool = handle(key);
        graphpool_scope *scope;
        auto status =
            core.scope_filter(pool.get(), accepts, new Filter(std::move(filter)), destroy, &scope);
        if (status != GRAPHPOOL_STATUS_OK) remove_user(key);
        check(status);
        std::lock_guard lock(mutex_);
        at(key).scope.reset(scope);
    }

    void end_scope(PoolKey key) {
        std::unique_lock lock(mutex_);
        auto scope = std::move(at(key).scope);
        lock.unlock();
        TORCH_CHECK(scope, "graphpool: nothing is being allocated to ", describe(key));
    }

    // What a filter has thrown during this thread's latest allocation.
    static std::exception_ptr take_thrown() { return std::exchange(thrown_, nullptr); }

private:
    struct Pool {
        std::shared_ptr<graphpool_pool> handle;
        Owned<graphpool_scope> scope{nullptr, core.scope_abandon};
        int users = 0;
    };

    static std::string describe(PoolKey key) {
        auto [device, id] = key;
        return c10::str("pool (", id.first, ", ", id.second, ") of device ", int(device));
    }

    Pool &at(PoolKey key) {
        auto pool = pools_.find(key);
        TORCH_CHECK(pool != pools_.end(), "graphpool: there is no ", describe(key));
        return pool->second;
    }

    static inline thread_local std::exception_ptr thrown_;
    std::mutex mutex_;
    std::map<PoolKey, Pool> pools_;
    std::set<c10::DeviceIndex> released_;
};

}  // namespace graphpool
