// Many small copies in one launch. After a change, run scripts/generate.sh and commit gather.ptx.

using word = unsigned long long;

// Each row is a destination, a source and a length. `BATCH` in src/device/cuda/gather.rs counts them.
struct Copies {
  word rows[32][3];
};

// blockIdx.y picks the copy.
extern "C" __global__ void gather(const Copies copies) {
  const word to = copies.rows[blockIdx.y][0], from = copies.rows[blockIdx.y][1];
  const word bytes = copies.rows[blockIdx.y][2];
  const word first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;

  const word vectors = (to | from) % sizeof(uint4) == 0 ? bytes / sizeof(uint4) : 0;
  for (word i = first; i < vectors; i += stride) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (word i = vectors * sizeof(uint4) + first; i < bytes; i += stride) {
    reinterpret_cast<char*>(to)[i] = reinterpret_cast<const char*>(from)[i];
  }
}
