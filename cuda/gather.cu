// Small copies, as kernels. After a change, run scripts/generate.sh and commit gather.ptx.

using word = unsigned long long;

// Each row is a destination, a source and a length. `BATCH` in src/device/cuda/gather.rs counts them.
struct Copies {
  word rows[32][3];
};

// Many copies in one launch. blockIdx.y picks the copy.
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

// `MAX_STORE` in src/device/cuda/gather.rs is this long.
struct Bytes {
  char bytes[512];
};

// An upload whose bytes travel in the launch, so that a graph owns them.
extern "C" __global__ void store(char* to, word count, const Bytes from) {
  for (word i = threadIdx.x; i < count; i += blockDim.x) to[i] = from.bytes[i];
}
