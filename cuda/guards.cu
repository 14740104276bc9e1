// guards.h on a GPU.

#define GP_FUNCTION __device__ static
#define GP_PUBLISH(to, value) (__threadfence_system(), *(volatile gp_word*)(to) = (value))
#include "guards.h"

extern "C" __global__ void graphpool_check(const gp_check check) {
  gp_check_part(&check, gp_word(blockIdx.x) * blockDim.x + threadIdx.x,
                gp_word(gridDim.x) * blockDim.x);
}
