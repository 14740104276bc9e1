// Times PyTorch's caching allocator or cuMemAllocAsync on one trace, by the same method as
// benches/allocator.rs: warm, with captures ignored and survivors freed at the end of each pass.
//
//   peers torch|driver TRACE    prints the median nanoseconds a call
//   peers checkpoint BLOCKS     prints those of PyTorch's checkpoint, and of its restore
//   peers grow BLOCKS BYTES     prints those that PyTorch takes to allocate them anew, and release them

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

namespace torch = c10::cuda::CUDACachingAllocator;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Call {
  size_t block, bytes;
  bool allocates;
};

std::vector<Call> load(const char* path) {
  std::ifstream file(path);
  std::vector<Call> calls;
  std::set<size_t> live;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string verb;
    size_t block = 0, bytes = 0;
    words >> verb >> block >> bytes;
    if (verb == "alloc") live.insert(block);
    if (verb == "free") live.erase(block);
    if (verb == "alloc" || verb == "free") calls.push_back({block, bytes, verb == "alloc"});
  }
  if (calls.empty()) throw std::runtime_error(std::string("no calls in ") + path);
  for (size_t block : live) calls.push_back({block, 0, false});
  return calls;
}

double median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

double ns_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

template <class Allocate, class Free>
double median_ns(const std::vector<Call>& calls, cudaStream_t stream, Allocate allocate, Free free) {
  std::vector<void*> blocks(calls.size());
  auto passes_for = [&](Clock::duration duration) {
    std::vector<double> times;
    for (auto end = Clock::now() + duration; times.size() < 3 || Clock::now() < end;) {
      auto start = Clock::now();
      for (const Call& call : calls) {
        if (call.allocates) {
          blocks.at(call.block) = allocate(call.bytes);
        } else {
          free(blocks.at(call.block));
        }
      }
      times.push_back(ns_since(start));
      cudaStreamSynchronize(stream);
    }
    return times;
  };
  passes_for(500ms);
  return median(passes_for(1s)) / calls.size();
}

template <class Code>
void check(Code code) {
  if (code != 0) throw std::runtime_error("CUDA error " + std::to_string(code));
}

double time_torch(const std::vector<Call>& calls, cudaStream_t stream) {
  torch::init(1);
  auto allocate = [&](size_t bytes) { return torch::raw_alloc_with_stream(bytes, stream); };
  return median_ns(calls, stream, allocate, [](void* block) { torch::raw_delete(block); });
}

double time_driver(const std::vector<Call>& calls, cudaStream_t stream) {
  CUmemoryPool pool;
  cuuint64_t keep_everything = ~cuuint64_t{0};
  check(cuDeviceGetDefaultMemPool(&pool, 0));
  check(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_everything));
  auto allocate = [&](size_t bytes) {
    CUdeviceptr block = 0;
    if (bytes > 0) check(cuMemAllocAsync(&block, bytes, stream));
    return reinterpret_cast<void*>(block);
  };
  auto free = [&](void* block) {
    if (block) check(cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(block), stream));
  };
  return median_ns(calls, stream, allocate, free);
}

void time_checkpoints(size_t count, cudaStream_t stream) {
  torch::init(1);
  const c10::MempoolId_t pool{0, 1};
  std::vector<std::shared_ptr<torch::AllocatorState>> layouts;
  std::vector<void*> blocks;
  for (size_t shift : {0, 3}) {
    for (void* block : std::exchange(blocks, {})) torch::raw_delete(block);
    torch::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
    for (size_t block = 0; block < count; block++) {
      blocks.push_back(torch::raw_alloc_with_stream(512 * (1 + (block + shift) % 8), stream));
    }
    torch::endAllocateToPool(0, pool);
    layouts.push_back(torch::getCheckpointState(0, pool));
  }
  std::vector<double> takes, restores;
  for (int round = 0; round < 100; round++) {
    auto start = Clock::now();
    auto checkpoint = torch::getCheckpointState(0, pool);
    takes.push_back(ns_since(start));
  }
  for (int round = 0; round < 100; round++) {
    auto start = Clock::now();
    auto delta = torch::setCheckpointPoolState(0, layouts[round % 2]);
    restores.push_back(ns_since(start));
    // The blocks are to stay live, as a tree's outputs would.
    for (auto& owner : delta.dataptrs_allocd) owner.release_context();
  }
  std::cout << median(takes) << ' ' << median(restores) << '\n';
}

double time_growth(size_t count, size_t bytes, cudaStream_t stream) {
  torch::init(1);
  std::vector<double> times;
  std::vector<void*> blocks(count);
  for (int round = 0; round < 7; round++) {
    auto start = Clock::now();
    for (void*& block : blocks) block = torch::raw_alloc_with_stream(bytes, stream);
    for (void* block : blocks) torch::raw_delete(block);
    torch::emptyCache();
    times.push_back(ns_since(start));
  }
  return median(times);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string peer = argc >= 3 ? argv[1] : "";
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  if (peer == "torch") {
    std::cout << time_torch(load(argv[2]), stream) << '\n';
  } else if (peer == "driver") {
    std::cout << time_driver(load(argv[2]), stream) << '\n';
  } else if (peer == "checkpoint") {
    time_checkpoints(std::stoul(argv[2]), stream);
  } else if (peer == "grow" && argc == 4) {
    std::cout << time_growth(std::stoul(argv[2]), std::stoul(argv[3]), stream) << '\n';
  } else {
    throw std::runtime_error("usage: peers torch|driver TRACE, checkpoint BLOCKS or grow BLOCKS BYTES");
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
