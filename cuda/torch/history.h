// libtorch's history settings, tracebacks and snapshots.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>

#include "core.h"

namespace graphpool {

namespace caching = c10::cuda::CUDACachingAllocator;

class History {
public:
    using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;

    struct Settings {
        bool enabled = false;
        caching::CreateContextFn gather = nullptr;
        size_t events = 0;
        caching::RecordContext when = caching::RecordContext::NEVER;
        std::vector<caching::TraceEntry::Action> skipped;
        std::string note;

        bool gathers(caching::RecordContext least) const {
            return enabled && gather && when >= least;
        }
    };

    // Has graphpool keep a traceback wherever it keeps a stack. That includes each block of a
    // private pool, so a leak there is reported with its traceback even while the history is off.
    static void supply_tracebacks() {
        auto gather = [](bool is_free) -> void * {
            try {
                auto gather = (is_free ? gather_frees_ : gather_allocations_).load();
                if (is_free && !gather) return nullptr;
                return new Context(gather ? gather()
                                          : torch::CapturedTraceback::gather(true, true, false));
            } catch (...) {
                return nullptr;
            }
        };
        check(core.set_context_source(
            gather, [](void *context) { delete static_cast<Context *>(context); }));
    }

    Settings settings() {
        std::lock_guard lock(mutex_);
        return settings_;
    }

    // Devices have yet to `follow`.
    void set(Settings settings) {
        std::lock_guard lock(mutex_);
        settings_ = std::move(settings);
        gather_allocations_ =
            settings_.gathers(caching::RecordContext::STATE) ? settings_.gather : nullptr;
        gather_frees_ = settings_.gathers(caching::RecordContext::ALL) ? settings_.gather : nullptr;
    }

    void follow(c10::DeviceIndex device, bool clear) {
        auto now = settings();
        if (clear || !now.enabled) check(core.set_history(device, GRAPHPOOL_HISTORY_OFF, 0, 0));
        if (!now.enabled) return;
        // libtorch's default is no bound at all. An event with a traceback is charged up to 4 KiB.
        size_t bytes = std::clamp<size_t>(now.events, 1 << 14, 1 << 18) << 12;
        auto level = now.gathers(caching::RecordContext::STATE) ? GRAPHPOOL_HISTORY_STACKS
                                                                : GRAPHPOOL_HISTORY_EVENTS;
        check(core.set_history(device, level, std::max<size_t>(now.events, 1), bytes));
        check(core.set_history_note(device, now.note.c_str()));
    }

    // These are the profiler's ranges, which graphpool knows nothing of.
    void annotate(c10::DeviceIndex device,
                  const std::vector<std::pair<std::string, std::string>> &fields) {
        Annotation annotation(device, 0);
        annotation.time_.t_ =
            std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
        annotation.metadata_.insert(fields.begin(), fields.end());
        std::lock_guard lock(mutex_);
        annotations_.push_back(std::move(annotation));
        while (annotations_.size() > std::min<size_t>(settings_.events, 100'000))
            annotations_.pop_front();
    }

    std::vector<Annotation> annotations() {
        std::lock_guard lock(mutex_);
        return {annotations_.begin(), annotations_.end()};
    }

    void forget_annotations() {
        std::lock_guard lock(mutex_);
        annotations_.clear();
    }

    // Adds `device` to a snapshot of `pool`, or of all pools for (0, 0).
    void describe(c10::DeviceIndex device, c10::MempoolId_t pool, bool with_events,
                  caching::SnapshotInfo &info) {
        Reader reader{device, pool, settings(), info};
        check(core.visit_snapshot(device, Reader::segment, Reader::block,
                                  with_events ? Reader::event : nullptr, &reader));
    }

private:
    using Context = std::shared_ptr<c10::GatheredContext>;

    struct Reader {
        c10::DeviceIndex device;
        c10::MempoolId_t pool;
        Settings settings;
        caching::SnapshotInfo &info;
        bool is_in_wanted_segment = false;

        bool wants(const uint64_t id[2]) const {
            return pool == c10::MempoolId_t(0, 0) || pool == c10::MempoolId_t(id[0], id[1]);
        }

        static Context context(void *context) {
            return context ? *static_cast<Context *>(context) : nullptr;
        }

        static void segment(void *data, const graphpool_segment *from) noexcept {
            auto &self = *static_cast<Reader *>(data);
            if (!(self.is_in_wanted_segment = self.wants(from->pool))) return;
            auto &to = self.info.segments.emplace_back();
            to.device = self.device;
            to.address = from->address;
            to.total_size = from->size;
            to.stream = pointer_to(from->stream);
            to.is_large = !from->is_small;
            to.is_expandable = from->is_expandable;
            to.owner_private_pool_id = {from->pool[0], from->pool[1]};
        }

        static void block(void *data, const graphpool_block *from) noexcept {
            auto &self = *static_cast<Reader *>(data);
            if (!self.is_in_wanted_segment) return;
            auto &segment = self.info.segments.back();
            auto &to = segment.blocks.emplace_back();
            to.size = from->size;
            to.requested_size = from->requested;
            to.allocated = from->is_live;
            to.active = from->is_live || from->is_pending;
            to.context_when_allocated = context(from->context);
            segment.allocated_size += to.allocated ? to.size : 0;
            segment.active_size += to.active ? to.size : 0;
            segment.requested_size += to.requested_size;
        }

        static void event(void *data, const graphpool_event *from) noexcept {
            auto &self = *static_cast<Reader *>(data);
            auto action = c10::CachingDeviceAllocator::parseTraceEntryAction(from->action);
            const auto &skipped = self.settings.skipped;
            if (!self.wants(from->pool) || std::count(skipped.begin(), skipped.end(), action))
                return;
            bool has_stack = self.settings.gathers(caching::RecordContext::ALLOC);
            auto &to = self.info.device_traces[self.device].emplace_back(
                action, self.device, from->address, from->size, pointer_to(from->stream),
                c10::MempoolId_t(from->pool[0], from->pool[1]), 0,
                has_stack ? context(from->context) : nullptr, "N/A", from->note ? from->note : "");
            to.time_.t_ = from->time_us;
        }
    };

    static inline std::atomic<caching::CreateContextFn> gather_allocations_, gather_frees_;
    std::mutex mutex_;
    Settings settings_;
    std::deque<Annotation> annotations_;
};

}  // namespace graphpool
