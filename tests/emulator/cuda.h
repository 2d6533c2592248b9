#pragma once
// Its names are CUDA's, and nvcc's warnings are not the host compiler's.
#pragma GCC system_header

#include <c10/util/Half.h>

// As NVRTC does, in every kind of build.
#undef NDEBUG

#include <array>
#include <bit>
#include <cassert>
#include <cmath>

// What kernels.cu uses of CUDA, and then that file itself.
namespace muster::test::cuda {

struct Place {
  unsigned x;
  unsigned y;
};
inline Place threadIdx, blockIdx, blockDim, gridDim;

void wait_for_block();

/// All threads of the block must call it, and the block must be of whole warps.
inline float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  static std::array<float, 1024> slots;
  slots[threadIdx.x] = value;
  wait_for_block();
  value = blockDim.x % 32 == 0 ? slots[threadIdx.x ^ distance] : NAN;
  wait_for_block();
  return value;
}
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
using std::isnan;

#define __device__ inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads wait_for_block
#define __expf expf
#include "core/kernels/gpu/kernels.cu"

inline float widen(Half value) { return c10::Half(value.bits, c10::Half::from_bits()); }
inline void round_into(Half& place, float value) { place.bits = c10::Half(value).x; }

}  // namespace muster::test::cuda
