// Each device's streams, limit and statistics. Asking graphpool about a device makes a context
// there, so it is asked only about those that libtorch has used.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core.h"

namespace graphpool {

class Devices {
public:
    // `set_up` is called for each device when it is first used.
    explicit Devices(std::function<void(c10::DeviceIndex)> set_up) : set_up_(std::move(set_up)) {}

    void use(c10::DeviceIndex index) {
        with(index, [](Device &) {});
    }

    std::vector<c10::DeviceIndex> used() {
        std::lock_guard lock(mutex_);
        std::vector<c10::DeviceIndex> indices;
        for (const auto &[index, device] : devices_) indices.push_back(index);
        return indices;
    }

    bool is_used(c10::DeviceIndex index) {
        std::lock_guard lock(mutex_);
        return devices_.count(index) > 0;
    }

    graphpool_stream *stream(c10::DeviceIndex index, cudaStream_t stream) {
        thread_local std::pair<c10::DeviceIndex, cudaStream_t> last{-1, nullptr};
        thread_local graphpool_stream *handle;
        if (last != std::pair(index, stream)) {
            with(index, [&](Device &device) {
                auto &known = device.streams[stream];
                if (!known) check(core.stream_wrap(index, stream, &known));
                handle = known;
            });
            last = {index, stream};
        }
        return handle;
    }

    double fraction(c10::DeviceIndex index) {
        std::lock_guard lock(mutex_);
        auto device = devices_.find(index);
        return device == devices_.end() ? 1 : device->second.fraction;
    }

    void set_fraction(c10::DeviceIndex index, double fraction) {
        TORCH_CHECK_VALUE(0 <= fraction && fraction <= 1, "the memory fraction is ", fraction,
                          ", but must be from 0 to 1");
        with(index, [&](Device &device) {
            check(core.set_limit(index,
                                 fraction < 1 ? uint64_t(fraction * device.total) : UINT64_MAX));
            device.fraction = fraction;
        });
    }

    // The most that may be reserved, and what the driver has free.
    std::pair<size_t, size_t> cap_and_free(c10::DeviceIndex index) {
        auto [free, total] = free_and_total(index);
        return {size_t(fraction(index) * total), free};
    }

    static graphpool_stats counters(c10::DeviceIndex index) {
        graphpool_stats now;
        check(core.get_stats(index, &now, sizeof now));
        return now;
    }

    c10::CachingDeviceAllocator::DeviceStats stats(c10::DeviceIndex index) {
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.max_split_size = -1;
        if (!is_used(index)) return stats;
        graphpool_stats base;
        with(index, [&](Device &device) { base = device.at_reset; });
        auto now = counters(index);
        auto set = [](c10::CachingAllocator::StatArray &stat, uint64_t current, uint64_t peak) {
            auto &all = stat[size_t(c10::CachingAllocator::StatType::AGGREGATE)];
            all.current = current, all.peak = std::max(current, peak);
            return &all;
        };
        set(stats.allocated_bytes, now.allocated_bytes, now.peak_allocated_bytes);
        set(stats.active_bytes, now.allocated_bytes + now.pending_bytes, now.peak_allocated_bytes);
        set(stats.requested_bytes, now.requested_bytes, now.peak_requested_bytes);
        set(stats.reserved_bytes, now.reserved_bytes, now.peak_reserved_bytes);
        auto *blocks = set(stats.allocation, now.live_blocks, 0);
        blocks->allocated = now.allocations - base.allocations;
        blocks->freed = now.frees - base.frees;
        stats.active = stats.allocation;
        stats.num_alloc_retries = now.retries - base.retries;
        stats.num_ooms = now.out_of_memory_errors - base.out_of_memory_errors;
        return stats;
    }

    void reset_accumulated(c10::DeviceIndex index) {
        if (is_used(index)) with(index, [&](Device &device) { device.at_reset = counters(index); });
    }

private:
    struct Device {
        size_t total = 0;
        double fraction = 1;
        graphpool_stats at_reset{};
        std::unordered_map<cudaStream_t, graphpool_stream *> streams;
    };

    static std::pair<size_t, size_t> free_and_total(c10::DeviceIndex index) {
        c10::cuda::CUDAGuard guard(index);
        size_t free = 0, total = 0;
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        return {free, total};
    }

    template <typename Action>
    void with(c10::DeviceIndex index, Action action) {
        if (!is_used(index)) {
            // This also makes the context current, as libraries expect a first allocation to have
            // done.
            Device device;
            device.total = free_and_total(index).second;
            check(core.expect_unrecorded_uses(index));
            std::unique_lock lock(mutex_);
            bool is_new = devices_.emplace(index, std::move(device)).second;
            lock.unlock();
            if (is_new) set_up_(index);
        }
        std::lock_guard lock(mutex_);
        action(devices_.at(index));
    }

    std::function<void(c10::DeviceIndex)> set_up_;
    std::mutex mutex_;
    std::map<c10::DeviceIndex, Device> devices_;
};

}  // namespace graphpool
