// Times PyTorch's caching allocator or cuMemAllocAsync on one trace, by the same method as
// benches/allocator.rs: warm, with captures ignored and survivors freed at the end of each pass.
//
//   peers torch|driver TRACE    prints the median nanoseconds a call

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
#include <vector>

namespace {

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
      times.push_back(std::chrono::duration<double, std::nano>(Clock::now() - start).count());
      cudaStreamSynchronize(stream);
    }
    return times;
  };
  passes_for(500ms);
  auto times = passes_for(1s);
  std::sort(times.begin(), times.end());
  return times[times.size() / 2] / calls.size();
}

template <class Code>
void check(Code code) {
  if (code != 0) throw std::runtime_error("CUDA error " + std::to_string(code));
}

double time_torch(const std::vector<Call>& calls, cudaStream_t stream) {
  namespace torch = c10::cuda::CUDACachingAllocator;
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

}  // namespace

int main(int argc, char** argv) try {
  std::string peer = argc == 3 ? argv[1] : "";
  if (peer != "torch" && peer != "driver") throw std::runtime_error("usage: peers torch|driver TRACE");
  auto calls = load(argv[2]);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::cout << (peer == "torch" ? time_torch(calls, stream) : time_driver(calls, stream)) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
