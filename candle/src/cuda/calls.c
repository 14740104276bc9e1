// Shows some of candle's calls to calls.rs, and then passes them on to the driver, cuBLAS or cuRAND.
//
// As in graphpool's hook, the definitions are hidden. They bind the calls of the program or library that this is
// linked into, and nobody else's. Every enum of those libraries is an int, and every handle a pointer.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

typedef unsigned long long address;

// What each library returns for a call that calls.rs has refused, or that cannot be found.
enum { DRIVER_NOT_PERMITTED = 800, CUBLAS_NOT_SUPPORTED = 15, CURAND_INTERNAL_ERROR = 999 };

static void* find(void* _Atomic* known, const char* name) {
  if (!*known) *known = dlsym(RTLD_NEXT, name);
  return *known;
}

// Calls the library's own definition of `name`, or else gives `failure`.
#define PASS_ON(name, failure, ...)              \
  ({                                             \
    static void* _Atomic known;                  \
    __typeof__(&name) next = find(&known, #name); \
    next ? next(__VA_ARGS__) : failure;          \
  })

#pragma GCC visibility push(hidden)

// Those that return a bool say whether the call may go on.
_Bool graphpool_candle_launch(void* kernel, void** parameters);
_Bool graphpool_candle_copy(address to);
_Bool graphpool_candle_download(void* to, void* stream);
_Bool graphpool_candle_synchronize(void* stream);
void* graphpool_candle_blas(void* handle);
_Bool graphpool_candle_create_generator(void);
int graphpool_candle_seeded(void* generator);
_Bool graphpool_candle_draw(void* generator);
_Bool graphpool_candle_destroy_generator(void* generator);

// Null before CUDA 12.3, which is why this is not linked.
const char* graphpool_candle_kernel_name(void* kernel) {
  static void* _Atomic known;
  int (*get_name)(const char**, void*) = find(&known, "cuFuncGetName");
  const char* name = NULL;
  return get_name && get_name(&name, kernel) == 0 ? name : NULL;
}

int cuLaunchKernel(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                   void** parameters, void** extra) {
  if (!graphpool_candle_launch(kernel, parameters)) return DRIVER_NOT_PERMITTED;
  return PASS_ON(cuLaunchKernel, DRIVER_NOT_PERMITTED, kernel, grid_x, grid_y, grid_z, block_x, block_y,
                 block_z, shared_bytes, stream, parameters, extra);
}

int cuMemcpyDtoDAsync_v2(address to, address from, size_t bytes, void* stream) {
  if (bytes > 0 && !graphpool_candle_copy(to)) return DRIVER_NOT_PERMITTED;
  return PASS_ON(cuMemcpyDtoDAsync_v2, DRIVER_NOT_PERMITTED, to, from, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, address from, size_t bytes, void* stream) {
  if (bytes > 0 && !graphpool_candle_download(to, stream)) return DRIVER_NOT_PERMITTED;
  return PASS_ON(cuMemcpyDtoHAsync_v2, DRIVER_NOT_PERMITTED, to, from, bytes, stream);
}

int cuStreamSynchronize(void* stream) {
  if (!graphpool_candle_synchronize(stream)) return DRIVER_NOT_PERMITTED;
  return PASS_ON(cuStreamSynchronize, DRIVER_NOT_PERMITTED, stream);
}

int cublasGemmStridedBatchedEx(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
                               const void* alpha, const void* a, int a_type, int lda, long long stride_a,
                               const void* b, int b_type, int ldb, long long stride_b, const void* beta,
                               void* c, int c_type, int ldc, long long stride_c, int count,
                               int compute_type, int algorithm) {
  return PASS_ON(cublasGemmStridedBatchedEx, CUBLAS_NOT_SUPPORTED, graphpool_candle_blas(handle),
                 transpose_a, transpose_b, m, n, k, alpha, a, a_type, lda, stride_a, b, b_type, ldb,
                 stride_b, beta, c, c_type, ldc, stride_c, count, compute_type, algorithm);
}

int cublasDgemmStridedBatched(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
                              const double* alpha, const double* a, int lda, long long stride_a,
                              const double* b, int ldb, long long stride_b, const double* beta, double* c,
                              int ldc, long long stride_c, int count) {
  return PASS_ON(cublasDgemmStridedBatched, CUBLAS_NOT_SUPPORTED, graphpool_candle_blas(handle),
                 transpose_a, transpose_b, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c,
                 ldc, stride_c, count);
}

int curandCreateGenerator(void** generator, int kind) {
  if (!graphpool_candle_create_generator()) return CURAND_INTERNAL_ERROR;
  return PASS_ON(curandCreateGenerator, CURAND_INTERNAL_ERROR, generator, kind);
}

int curandSetPseudoRandomGeneratorSeed(void* generator, unsigned long long seed) {
  int code = PASS_ON(curandSetPseudoRandomGeneratorSeed, CURAND_INTERNAL_ERROR, generator, seed);
  return code ? code : graphpool_candle_seeded(generator);
}

int curandDestroyGenerator(void* generator) {
  if (!graphpool_candle_destroy_generator(generator)) return 0;
  return PASS_ON(curandDestroyGenerator, CURAND_INTERNAL_ERROR, generator);
}

#define DRAW(name, ...)                                              \
  if (!graphpool_candle_draw(generator)) return CURAND_INTERNAL_ERROR; \
  return PASS_ON(name, CURAND_INTERNAL_ERROR, generator, __VA_ARGS__)

int curandGenerateUniform(void* generator, float* to, size_t count) {
  DRAW(curandGenerateUniform, to, count);
}

int curandGenerateUniformDouble(void* generator, double* to, size_t count) {
  DRAW(curandGenerateUniformDouble, to, count);
}

int curandGenerateNormal(void* generator, float* to, size_t count, float mean, float deviation) {
  DRAW(curandGenerateNormal, to, count, mean, deviation);
}

int curandGenerateNormalDouble(void* generator, double* to, size_t count, double mean, double deviation) {
  DRAW(curandGenerateNormalDouble, to, count, mean, deviation);
}

#pragma GCC visibility pop
