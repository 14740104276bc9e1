// Kernels for the examples and the tests. Every parameter is a 64-bit word, as `Kernel` requires.
// After a change, run scripts/generate.sh and commit samples.ptx.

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

// The gradient of relu: y = g where x is positive, and else 0
extern "C" __global__ void relu_gradient(float* y, const float* g, const float* x, word count) {
  word i = thread_index();
  if (i < count) y[i] = x[i] > 0 ? g[i] : 0;
}

// y[columns][rows] from x[rows][columns]
extern "C" __global__ void transpose(float* y, const float* x, word rows, word columns) {
  word i = thread_index();
  if (i < rows * columns) y[i % columns * rows + i / columns] = x[i];
}

// y = a + scale * b, where y may be a, and scale holds a float's bits
extern "C" __global__ void add(float* y, const float* a, const float* b, word count, word scale) {
  word i = thread_index();
  if (i < count) y[i] = a[i] + __uint_as_float(scale) * b[i];
}

// y = y * factor + x for each byte, with x repeated as needed
extern "C" __global__ void mix(unsigned char* y, const unsigned char* x, word y_count, word x_count,
                               word factor) {
  word i = thread_index();
  if (i < y_count) y[i] = y[i] * factor + x[i % x_count];
}

// Keeps a stream busy.
extern "C" __global__ void spin(word cycles) {
  long long start = clock64();
  while (word(clock64() - start) < cycles) {}
}
