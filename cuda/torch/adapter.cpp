// libtorch's CUDA allocator, on graphpool's C ABI. See docs/libtorch.md.
//
// The interface changes with each release of libtorch, so this is built against the one that is
// installed.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "core.h"
#include "devices.h"
#include "graphpool_torch.h"
#include "history.h"
#include "pools.h"

namespace graphpool {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

// Tells libtorch's profiler of a block that has just come, or is about to go.
void profile(void *pointer, int sign) {
    int32_t device;
    size_t bytes;
    if (!pointer || core.describe(address_of(pointer), &device, &bytes) != GRAPHPOOL_STATUS_OK)
        return;
    auto now = Devices::counters(device);
    int64_t size = (bytes + 511) / 512 * 512;
    c10::reportMemoryUsageToProfiler(pointer, sign * size,
                                     now.allocated_bytes - (sign < 0 ? size : 0),
                                     now.reserved_bytes, c10::Device(c10::kCUDA, device));
}

graphpool_status try_free(void *pointer) {
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) profile(pointer, -1);
    return core.free(address_of(pointer));
}

// Every block has this one deleter, which is how graph trees know them.
void delete_block(void *pointer) { warn(try_free(pointer)); }

c10::DataPtr owner_of(void *pointer, DeviceIndex device) {
    return {pointer, pointer, delete_block, c10::Device(c10::kCUDA, device)};
}

struct Checkpoint final : caching::AllocatorState {
    MempoolId_t pool;
    Owned<graphpool_checkpoint> handle{nullptr, core.checkpoint_release};
};

class Adapter final : public caching::CUDAAllocator {
public:
    std::string name() override { return "graphpool"; }
    void init(int device_count) override { device_count_ = device_count; }
    bool initialized() override { return device_count_ > 0; }

    // Blocks.

    c10::DataPtr allocate(size_t bytes) override {
        auto device = c10::cuda::current_device();
        return owner_of(allocate_on(device, c10::cuda::getCurrentCUDAStream(device), bytes),
                        device);
    }

    void *raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }

    void *raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
        return allocate_on(c10::cuda::current_device(), stream, bytes);
    }

    void raw_delete(void *pointer) override { check(try_free(pointer)); }
    c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        if (!data.get() || data.get_deleter() != delete_block) return;
        if (stream.device() != data.device()) unsupported("recording a stream of another device");
        check(core.record_stream(address_of(data.get_context()),
                                 devices_.stream(stream.device_index(), stream)));
    }

    void copy_data(void *to, const void *from, size_t bytes) const override {
        C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
    }

    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device,
                            size_t bytes, cudaStream_t stream, bool) override {
        if (to_device != from_device)
            return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
        return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }

    // Limits and statistics.

    // It is given an id by the destructor of a MemPool, which has just released that.
    void emptyCache(MempoolId_t id) override {
        for (auto device : devices_.used()) {
            if (id != MempoolId_t(0, 0)) {
                warn(core.trim_released_pools(device));
                continue;
            }
            // A deleted graph may still be running, on a stream that graphpool has never seen.
            if (pools_.take_released(device)) {
                c10::cuda::CUDAGuard guard(device);
                c10::cuda::device_synchronize();
            }
            check(core.trim(device));
        }
    }

    double getMemoryFraction(DeviceIndex device) override { return devices_.fraction(device); }
    void setMemoryFraction(double fraction, DeviceIndex device) override {
        devices_.set_fraction(device, fraction);
    }

    // cuDNN asks this for the size of workspace to try first.
    void cacheInfo(DeviceIndex device, size_t *largest) override {
        auto [cap, free] = devices_.cap_and_free(device);
        auto now = Devices::counters(device);
        size_t used = now.allocated_bytes + now.pending_bytes,
               most = std::min(cap, now.reserved_bytes + free);
        *largest = std::max(*largest, most - std::min(most, used));
    }

    caching::DeviceStats getDeviceStats(DeviceIndex device) override {
        return devices_.stats(device);
    }
    void resetAccumulatedStats(DeviceIndex device) override { devices_.reset_accumulated(device); }

    void resetPeakStats(DeviceIndex device) override {
        if (devices_.is_used(device)) check(core.reset_peaks(device));
    }

    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
        std::lock_guard lock(observers_mutex_);
        observers_.push_back(std::move(observer));
    }

    // Pools.

    void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> source) override {
        if (source) unsupported("a MemPool with an allocator of its own");
        devices_.use(device);
        pools_.add_user({device, id});
    }

    void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                             std::function<bool(cudaStream_t)> filter) override {
        devices_.use(device);
        pools_.begin_scope({device, id}, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
        pools_.end_scope({device, id});
    }
    void releasePool(DeviceIndex device, MempoolId_t id) override {
        pools_.remove_user({device, id});
    }
    int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
        return pools_.users({device, id});
    }

    // Graph trees.

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                  const std::unordered_set<void *> &live) override {
        std::vector<uint64_t> addresses(live.size());
        std::transform(live.begin(), live.end(), addresses.begin(), address_of);
        auto status = core.pool_check_live(pools_.handle({device, id}).get(), addresses.data(),
                                           addresses.size());
        if (status != GRAPHPOOL_STATUS_LEAK) check(status);
        return status == GRAPHPOOL_STATUS_OK;
    }

    std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                                MempoolId_t id) override {
        auto checkpoint = std::make_shared<Checkpoint>();
        graphpool_checkpoint *handle;
        check(core.checkpoint_take(pools_.handle({device, id}).get(), &handle));
        checkpoint->pool = id;
        checkpoint->handle.reset(handle);
        return checkpoint;
    }

    caching::CheckpointDelta setCheckpointPoolState(
        DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
        auto *checkpoint = dynamic_cast<Checkpoint *>(state.get());
        TORCH_CHECK(checkpoint, "graphpool: the checkpoint is another allocator's");
        std::pair<DeviceIndex, caching::CheckpointDelta> result(device, caching::CheckpointDelta());
        auto visit = [](void *data, uint64_t address, bool is_live) noexcept {
            auto &[device, delta] = *static_cast<decltype(result) *>(data);
            // To libtorch a restore frees every block, so any old owner can be called stale.
            delta.ptrs_freed.push_back(pointer_to(address));
            if (is_live) delta.dataptrs_allocd.push_back(owner_of(pointer_to(address), device));
        };
        auto pool = pools_.handle({device, checkpoint->pool});
        check(core.checkpoint_restore(checkpoint->handle.get(), pool.get(), visit, &result));
        return std::move(result.second);
    }

    // History and snapshots.

    bool isHistoryEnabled() override { return history_.settings().enabled; }
    std::string getUserMetadata() override { return history_.settings().note; }

    void recordHistory(bool enabled, caching::CreateContextFn gather, size_t events,
                       caching::RecordContext when, bool clear,
                       const std::vector<std::string> &skipped) override {
        History::Settings settings{enabled, gather, events, when, {}, getUserMetadata()};
        for (const auto &action : skipped) {
            settings.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
        }
        history_.set(std::move(settings));
        if (clear || !enabled) history_.forget_annotations();
        for (auto device : devices_.used()) history_.follow(device, clear);
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &fields) override {
        if (isHistoryEnabled()) history_.annotate(c10::cuda::current_device(), fields);
    }

    void setUserMetadata(const std::string &note) override {
        auto settings = history_.settings();
        settings.note = note;
        history_.set(std::move(settings));
        for (auto device : devices_.used()) check(core.set_history_note(device, note.c_str()));
    }

    caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_events) override {
        caching::SnapshotInfo info{};
        info.config_metadata.max_split_size = SIZE_MAX;
        info.config_metadata.expandable_segments = true;
        if (with_events) info.external_annotations = history_.annotations();
        info.device_traces.resize(c10::cuda::device_count());
        for (auto device : devices_.used()) history_.describe(device, pool, with_events, info);
        return info;
    }

    // What it does not do.

    bool isEnabled() const override { return true; }

    void enable(bool caches) override {
        if (!caches) unsupported("turning caching off");
    }

    void setUseOnOOM(DeviceIndex, MempoolId_t, bool lends) override {
        if (lends) unsupported("a MemPool with use_on_oom");
    }

    void setNoSplit(DeviceIndex, MempoolId_t) override { unsupported("a MemPool with no_split"); }
    void pushCompileContext(std::string &) override {
        unsupported("compile contexts in the history");
    }
    void enablePeerAccess(DeviceIndex, DeviceIndex) override {
        unsupported("peer access between GPUs");
    }
    void *getBaseAllocation(void *, size_t *) override { unsupported("getBaseAllocation"); }
    caching::ShareableHandle shareIpcHandle(void *) override {
        unsupported("sharing tensors by IPC");
    }
    std::shared_ptr<void> getIpcDevPtr(std::string) override {
        unsupported("sharing tensors by IPC");
    }
    void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
        unsupported("allocator trace trackers");
    }

    std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override {
        unsupported("getExpandableSegmentSizes");
    }

private:
    void *allocate_on(DeviceIndex device, cudaStream_t stream, size_t bytes) {
        if (bytes == 0) return nullptr;
        uint64_t address;
        auto status = core.allocate(devices_.stream(device, stream), bytes, &address);
        if (auto thrown = Pools::take_thrown(); C10_UNLIKELY(thrown)) {
            core.free(address);
            std::rethrow_exception(thrown);
        }
        // The one invalid argument that there can be is a size beyond any device.
        if (status == GRAPHPOOL_STATUS_OUT_OF_MEMORY ||
            status == GRAPHPOOL_STATUS_INVALID_ARGUMENT) {
            run_out(device, bytes);
        }
        check(status);
        if (C10_UNLIKELY(c10::memoryProfilingEnabled())) profile(pointer_to(address), 1);
        return pointer_to(address);
    }

    [[noreturn]] void run_out(DeviceIndex device, size_t bytes) {
        // Libraries know this error by its first words.
        auto message = c10::str("CUDA out of memory. graphpool, on GPU ", int(device), ": ",
                                core.last_error());
        auto [cap, free] = devices_.cap_and_free(device);
        auto now = Devices::counters(device);
        c10::reportOutOfMemoryToProfiler(bytes, now.allocated_bytes, now.reserved_bytes,
                                         c10::Device(c10::kCUDA, device));
        std::unique_lock lock(observers_mutex_);
        auto observers = observers_;
        lock.unlock();
        for (const auto &observer : observers) observer(device, bytes, cap, free);
        C10_THROW_ERROR(OutOfMemoryError, message);
    }

    std::atomic<int> device_count_ = 0;
    History history_;
    // A Rust host may have set a history of its own, which stays until libtorch asks for one.
    Devices devices_{[this](DeviceIndex device) {
        if (isHistoryEnabled()) history_.follow(device, false);
    }};
    Pools pools_;
    std::mutex observers_mutex_;
    std::vector<caching::OutOfMemoryObserver> observers_;
};

void install(decltype(&graphpool_lookup) lookup) {
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    if (dynamic_cast<Adapter *>(caching::get())) {
        TORCH_CHECK(Core::load(lookup).free == core.free,
                    "another copy of graphpool is libtorch's allocator");
        return;
    }
    TORCH_CHECK(!caching::get()->initialized(),
                "libtorch has already used CUDA with its own allocator\n",
                "help: install graphpool before the first CUDA tensor or call");
    core = Core::load(lookup);
    History::supply_tracebacks();
    // It is never destroyed, because tensors can outlive any static.
    std::shared_ptr<Adapter> adapter(new Adapter, [](Adapter *) {});
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator(adapter);
    c10::SetAllocator(c10::kCUDA, adapter.get());
}

}  // namespace
}  // namespace graphpool

const char *graphpool_torch_install(decltype(&graphpool_lookup) lookup) {
    thread_local std::string reason;
    try {
        graphpool::install(lookup);
        return nullptr;
    } catch (const c10::Error &error) {
        reason = error.what_without_backtrace();
    } catch (const std::exception &error) {
        reason = error.what();
    }
    return reason.c_str();
}
