// Kernels for the examples and the tests. Every parameter is a 64-bit word, as `Kernel` requires.
// After a change, run scripts/build-ptx.sh and commit samples.ptx.

using word = unsigned long long;

__device__ static word thread_index() { return word(blockIdx.x) * blockDim.x + threadIdx.x; }

// y[rows][outputs] = x[rows][inputs] * w[inputs][outputs]
extern "C" __global__ void matmul(float* y, const float* x, const float* w, word rows, word inputs,
                                  word outputs) {
  word i = thread_index();
  if (i >= rows * outputs) return;
  word row = i / outputs, column = i % outputs;
  float sum = 0;
  for (word k = 0; k < inputs; k++) sum += x[row * inputs + k] * w[k * outputs + column];
  y[i] = sum;
}

extern "C" __global__ void relu(float* y, const float* x, word count) {
  word i = thread_index();
  if (i < count) y[i] = fmaxf(x[i], 0);
}

extern "C" __global__ void add(float* y, const float* a, const float* b, word count) {
  word i = thread_index();
  if (i < count) y[i] = a[i] + b[i];
}

// Keeps a stream busy.
extern "C" __global__ void spin(word cycles) {
  long long start = clock64();
  while (word(clock64() - start) < cycles) {}
}
