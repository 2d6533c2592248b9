// NVRTC compiles this with no headers, one kernel at a time. All arithmetic is in float32, and all
// sums have a fixed order.

using Index = long long;
constexpr int kWarp = 32;

struct BFloat16 {
  unsigned short bits;
};
struct Half {
  unsigned short bits;
};
using Float = float;

__device__ float widen(float value) { return value; }
__device__ float widen(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }

__device__ void round_into(float& place, float value) { place = value; }
__device__ void round_into(BFloat16& place, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(place.bits) : "f"(value));
#else
  const unsigned bits = __float_as_uint(value);
  place.bits = isnan(value) ? 0x7FFF : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
#endif
}

// The tests' emulator has its own.
#ifdef __CUDA_ARCH__
__device__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
__device__ void round_into(Half& place, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(place.bits) : "f"(value));
}
#endif

/// Adjacent elements, which move in one instruction.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T at[kWidth];
};

template <int kWidth, typename T>
__device__ Pack<T, kWidth> load(const T* first) {
  return *reinterpret_cast<const Pack<T, kWidth>*>(first);
}

template <typename T, int kWidth>
__device__ void store(T* first, const Pack<T, kWidth>& pack) {
  *reinterpret_cast<Pack<T, kWidth>*>(first) = pack;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines each of the values over a block of whole warps, and gives every thread the results.
template <int kCount, typename Combine>
__device__ void reduce_over_block(float (&values)[kCount], Combine combine) {
  __shared__ float of_warp[kWarp][kCount];
  for (int i = 0; i < kCount; ++i) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      values[i] = combine(values[i], __shfl_xor_sync(~0U, values[i], distance));
    }
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][i] = values[i];
  }
  __syncthreads();
  for (int i = 0; i < kCount; ++i) values[i] = of_warp[0][i];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) {
    for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], of_warp[warp][i]);
  }
  __syncthreads();
}

/// The fast one errs by far less than a half type rounds.
template <typename T>
__device__ float exp_for(float value) {
  return sizeof(T) == sizeof(float) ? expf(value) : __expf(value);
}

/// A block for each row. Its second reading of the row comes from the cache.
template <typename T, int kWidth>
__global__ void __launch_bounds__(1024, 2)
    score_rows(T* logits, Index stride, int classes, const Index* labels, const float* factors,
               float smoothing, float* losses) {
  T* row = logits + blockIdx.x * stride;
  const Index label = labels[blockIdx.x];
  assert(label >= 0 && label < classes && "linear_cross_entropy() was given a label out of range");
  const float labelled = widen(row[label]);
  const int packed = classes - classes % kWidth;
  const int last = packed + threadIdx.x;

  // Finite, so that logits of minus infinity give no NaN.
  float largest = -3e38F;
  float total = 0;
  float sum = 0;
  const auto take = [&](const auto& pack) {
    const float before = largest;
    for (const T logit : pack.at) largest = fmaxf(largest, widen(logit));
    total *= exp_for<T>(before - largest);
    for (const T logit : pack.at) {
      total += exp_for<T>(widen(logit) - largest);
      sum += widen(logit);
    }
  };
  for (int i = threadIdx.x * kWidth; i < packed; i += blockDim.x * kWidth) {
    take(load<kWidth>(row + i));
  }
  if (last < classes) take(load<1>(row + last));

  float peak[] = {largest};
  reduce_over_block(peak, Largest());
  float sums[] = {total * exp_for<T>(largest - peak[0]), sum};
  reduce_over_block(sums, Sum());
  if (threadIdx.x == 0) {
    const float spread = smoothing > 0 ? smoothing * (peak[0] - sums[1] / classes) : 0;
    losses[blockIdx.x] = logf(sums[0]) + (1 - smoothing) * (peak[0] - labelled) + spread;
  }
  if (factors == nullptr) return;

  const float factor = factors[blockIdx.x];
  const float scale = factor / sums[0];
  const float shift = factor * smoothing / classes;
  const auto slope = [&](float logit) { return exp_for<T>(logit - peak[0]) * scale - shift; };
  for (int i = threadIdx.x * kWidth; i < packed; i += blockDim.x * kWidth) {
    auto pack = load<kWidth>(row + i);
    for (T& logit : pack.at) round_into(logit, slope(widen(logit)));
    store(row + i, pack);
  }
  if (last < classes) round_into(row[last], slope(widen(row[last])));
  __syncthreads();
  if (threadIdx.x == 0) round_into(row[label], slope(labelled) - factor * (1 - smoothing));
}

/// `result = wide + half`, or just `half` if `wide` is null. A thread has `kRounds` packs of four.
template <typename T, int kRounds>
__global__ void widen_and_add(const float* __restrict__ wide, const T* __restrict__ half,
                              float* __restrict__ result, Index count) {
  const Index first = 4 * (Index{blockIdx.x} * blockDim.x * kRounds + threadIdx.x);
  Pack<T, 4> halves[kRounds];
  Pack<float, 4> sums[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    const Index i = first + Index{4} * round * blockDim.x;
    if (i >= count) break;
    halves[round] = load<4>(half + i);
    if (wide != nullptr) sums[round] = load<4>(wide + i);
  }
  for (int round = 0; round < kRounds; ++round) {
    const Index i = first + Index{4} * round * blockDim.x;
    if (i >= count) break;
    for (int j = 0; j < 4; ++j) {
      const float value = widen(halves[round].at[j]);
      sums[round].at[j] = wide != nullptr ? sums[round].at[j] + value : value;
    }
    store(result + i, sums[round]);
  }
}

/// Row y of `result` gets the sum of every `gridDim.y`-th band of rows. A block is `kAcross`
/// threads side by side, each with a pack of columns, and `kDown` of those, one for each row of a
/// band.
template <typename T, typename Result, int kAcross, int kDown>
__global__ void __launch_bounds__(kAcross* kDown)
    sum_columns(const T* __restrict__ matrix, Index rows, int columns,
                Result* __restrict__ result) {
  constexpr int kWidth = 16 / sizeof(T);
  constexpr int kColumns = kAcross * kWidth;
  __shared__ float sums[kDown][kColumns + 1];
  const int column = blockIdx.x * kColumns + threadIdx.x * kWidth;
  float own[kWidth] = {};
  if (column < columns) {
#pragma unroll 4
    for (Index row = blockIdx.y * kDown + threadIdx.y; row < rows; row += gridDim.y * kDown) {
      const auto pack = load<kWidth>(matrix + row * columns + column);
      for (int i = 0; i < kWidth; ++i) own[i] += widen(pack.at[i]);
    }
  }
  for (int i = 0; i < kWidth; ++i) sums[threadIdx.y][threadIdx.x * kWidth + i] = own[i];
  __syncthreads();
  const int i = threadIdx.y * kAcross + threadIdx.x;
  if (i >= kColumns || blockIdx.x * kColumns + i >= columns) return;
  float total = 0;
  for (int row = 0; row < kDown; ++row) total += sums[row][i];
  round_into(result[Index{blockIdx.y} * columns + blockIdx.x * kColumns + i], total);
}

/// One pass for all three gradients. A thread keeps four columns, and a block takes `kRows` rows at
/// a time. Its row of `partial` gets its terms of the weight's gradient, and then of the bias's.
template <int kRows>
__global__ void __launch_bounds__(1024)
    layer_norm_backward(const float* __restrict__ d_output, const float* __restrict__ input,
                        const float* __restrict__ means, const float* __restrict__ rstds,
                        const float* __restrict__ weight, Index rows, int columns,
                        float* __restrict__ d_input, float* __restrict__ partial) {
  using Four = Pack<float, 4>;
  const int column = 4 * threadIdx.x;
  const bool has_columns = column < columns;
  const Four gain = has_columns ? load<4>(weight + column) : Four{};
  Four d_weight = {};
  Four d_bias = {};
  for (Index first = Index{blockIdx.x} * kRows; first < rows; first += Index{gridDim.x} * kRows) {
    Four slope[kRows] = {};
    Four normal[kRows] = {};
    float mean[kRows] = {};
    float rstd[kRows] = {};
    for (int r = 0; r < kRows; ++r) {
      if (!has_columns || first + r >= rows) continue;
      slope[r] = load<4>(d_output + (first + r) * columns + column);
      normal[r] = load<4>(input + (first + r) * columns + column);
      mean[r] = means[first + r];
      rstd[r] = rstds[first + r];
    }
    float sums[2 * kRows] = {};
    for (int r = 0; r < kRows; ++r) {
      for (int i = 0; i < 4; ++i) {
        normal[r].at[i] = (normal[r].at[i] - mean[r]) * rstd[r];
        d_weight.at[i] += slope[r].at[i] * normal[r].at[i];
        d_bias.at[i] += slope[r].at[i];
        slope[r].at[i] *= gain.at[i];
        sums[2 * r] += slope[r].at[i];
        sums[2 * r + 1] += slope[r].at[i] * normal[r].at[i];
      }
    }
    reduce_over_block(sums, Sum());
    const float share = 1.0F / columns;
    for (int r = 0; r < kRows; ++r) {
      if (!has_columns || first + r >= rows) continue;
      for (int i = 0; i < 4; ++i) {
        const float shared = (sums[2 * r] + normal[r].at[i] * sums[2 * r + 1]) * share;
        slope[r].at[i] = (slope[r].at[i] - shared) * rstd[r];
      }
      store(d_input + (first + r) * columns + column, slope[r]);
    }
  }
  if (!has_columns) return;
  store(partial + Index{blockIdx.x} * 2 * columns + column, d_weight);
  store(partial + (Index{blockIdx.x} * 2 + 1) * columns + column, d_bias);
}
