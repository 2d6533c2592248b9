#include "core/kernels/attention.h"

#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/kernels/loops.h"
#include "core/kernels/parallel_for.h"

// Note [Attention in tiles]
// Queries and keys are cut into tiles of 32, padded with zeros, so every product has one of three
// shapes and stays in the first-level cache. Scores have a row for each key and a column for each
// query, so a softmax runs down the columns with no sum across a vector.
namespace muster::core {
namespace {

constexpr auto kTile = static_cast<std::int64_t>(loops::kColumns);
/// Shorter ones would be mostly padding. The keys of longer ones would not stay in the cache.
constexpr std::int64_t kMinLength = 16;
constexpr std::int64_t kMaxKeys = 4096;

/// [batch, heads, length, width], and one head of that.
using Heads = at::TensorAccessor<float, 4>;
using ConstHeads = at::TensorAccessor<const float, 4>;
using Head = at::TensorAccessor<float, 2>;
using ConstHead = at::TensorAccessor<const float, 2>;

/// Dense matrices, by rows: `result` is, or has added to it, `left` times `right`.
void tile_product(std::int64_t rows, std::int64_t inner, std::int64_t columns, const float* left,
                  const float* right, float* result, bool adds) {
  at::native::cpublas::brgemm(rows, columns, inner, inner, columns, columns, adds, left, right,
                              result, /*is_vnni=*/false);
}

/// Tiles of `kTile` positions, each [kTile, width] or, if transposed, [width, kTile].
template <bool Transposed>
class Tiles {
 public:
  Tiles(std::int64_t length, std::int64_t width)
      : count_((length + kTile - 1) / kTile),
        width_(width),
        memory_(c10::GetCPUAllocator()->allocate(count_ * kTile * width * sizeof(float))) {}

  std::int64_t count() const { return count_; }
  float* operator[](std::int64_t tile) const {
    return static_cast<float*>(memory_.get()) + (tile * kTile * width_);
  }
  void clear() const { std::fill((*this)[0], (*this)[count_], 0.0F); }

  /// Fills them from position `first` on, as far as the head goes, and the rest with zeros.
  void load(const ConstHead& head, std::int64_t first = 0, float factor = 1) const {
    for (std::int64_t tile = 0; tile < count_; ++tile, first += kTile) {
      const std::int64_t length = std::min(kTile, head.size(0) - first);
      if (length < kTile) std::fill((*this)[tile], (*this)[tile + 1], 0.0F);
      kMove({head[first].data(), head.stride(0)}, {(*this)[tile], stride()}, length, width_,
            factor);
    }
  }

  void store(Head head, std::int64_t first = 0, float factor = 1) const {
    for (std::int64_t tile = 0; tile < count_; ++tile, first += kTile) {
      const std::int64_t length = std::min(kTile, head.size(0) - first);
      kMove({(*this)[tile], stride()}, {head[first].data(), head.stride(0)},
            Transposed ? width_ : length, Transposed ? length : width_, factor);
    }
  }

 private:
  static constexpr auto kMove = Transposed ? loops::transpose : loops::copy;

  std::int64_t stride() const { return Transposed ? kTile : width_; }

  std::int64_t count_;
  std::int64_t width_;
  c10::DataPtr memory_;
};
using RowTiles = Tiles<false>;
using ColumnTiles = Tiles<true>;

/// One call's sizes. A task is one head of keys, with the group of query heads that it serves.
struct Attention {
  Attention(const at::Tensor& query, const at::Tensor& key, bool causal,
            std::optional<double> given_scale)
      : key_heads(key.size(1)),
        group(query.size(1) / key_heads),
        tasks(key.size(0) * key_heads),
        queries(query.size(2)),
        keys(key.size(2)),
        width(key.size(3)),
        is_causal(causal),
        scale(static_cast<float>(given_scale.value_or(1 / std::sqrt(static_cast<double>(width))))) {
  }

  /// How many tiles of keys the tile of queries that starts at `query` sees.
  std::int64_t tiles_seen(std::int64_t query) const {
    return ((is_causal ? std::min(keys, query + kTile) : keys) + kTile - 1) / kTile;
  }

  /// Scores one tile, with minus infinity for padding and for the future.
  void score(const RowTiles& key_tiles, std::int64_t tile, const ColumnTiles& scaled_queries,
             std::int64_t query, float* scores) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    tile_product(kTile, width, kTile, key_tiles[tile], scaled_queries[0], scores, /*adds=*/false);
    const std::int64_t rows = std::min(kTile, keys - (tile * kTile));
    std::fill(scores + (rows * kTile), scores + (kTile * kTile), kHidden);
    if (!is_causal || tile * kTile != query) return;
    for (std::int64_t row = 1; row < rows; ++row) std::fill_n(scores + (row * kTile), row, kHidden);
  }

  std::int64_t key_heads;
  std::int64_t group;
  std::int64_t tasks;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t width;
  bool is_causal;
  float scale;
};

bool is_float_heads(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.dim() == 4 &&
         tensor.numel() > 0 && tensor.stride(3) == 1;
}

/// False for all that is wrong, so that LibTorch gives its usual error.
bool takes_tiles(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                 double dropout, const std::optional<at::Tensor>& mask) {
  return is_float_heads(query) && is_float_heads(key) && is_float_heads(value) && dropout == 0 &&
         !(mask && mask->defined()) && key.sizes() == value.sizes() &&
         query.size(0) == key.size(0) && query.size(1) % key.size(1) == 0 &&
         query.size(3) == key.size(3) && std::min(query.size(2), key.size(2)) >= kMinLength &&
         key.size(2) <= kMaxKeys && key.size(0) * key.size(1) >= at::get_num_threads();
}

/// With the heads of a position side by side, as LibTorch's kernel has them, so that joining the
/// heads copies nothing.
at::Tensor empty_heads(at::IntArrayRef sizes) {
  std::vector<std::int64_t> swapped = sizes.vec();
  std::swap(swapped[1], swapped[2]);
  return at::empty(swapped, at::kFloat).transpose(1, 2);
}

std::tuple<at::Tensor, at::Tensor> attention_kernel(const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value, double dropout,
                                                    bool is_causal,
                                                    const std::optional<at::Tensor>& mask,
                                                    std::optional<double> scale) {
  if (!takes_tiles(query, key, value, dropout, mask)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                is_causal, mask, scale);
  }
  const Attention call(query, key, is_causal, scale);
  const at::Tensor output = empty_heads(query.sizes());
  const at::Tensor log_sum_exp = empty_heads(query.sizes().slice(0, 3));
  const ConstHeads q = query.accessor<const float, 4>();
  const ConstHeads k = key.accessor<const float, 4>();
  const ConstHeads v = value.accessor<const float, 4>();
  Heads out = output.accessor<float, 4>();
  auto logs = log_sum_exp.accessor<float, 3>();

  parallel_for(call.tasks, 1, [&](std::int64_t begin, std::int64_t end) {
    const RowTiles keys(call.keys, call.width);
    const ColumnTiles values(call.keys, call.width);
    const ColumnTiles queries(kTile, call.width);
    const ColumnTiles result(kTile, call.width);
    const RowTiles scores(call.keys, kTile);
    std::array<float, kTile> tile_logs;
    const auto attend = [&](std::int64_t row, std::int64_t head, std::int64_t first) {
      const std::int64_t tiles = call.tiles_seen(first);
      queries.load(q[row][head], first, call.scale);
      for (std::int64_t tile = 0; tile < tiles; ++tile) {
        call.score(keys, tile, queries, first, scores[tile]);
      }
      loops::softmax_columns({scores[0], scores[tiles]}, tile_logs);
      for (std::int64_t tile = 0; tile < tiles; ++tile) {
        tile_product(call.width, kTile, kTile, values[tile], scores[tile], result[0], tile > 0);
      }
      result.store(out[row][head], first);
      for (std::int64_t i = 0; i < std::min(kTile, call.queries - first); ++i) {
        logs[row][head][first + i] = tile_logs[i];
      }
    };
    for (std::int64_t task = begin; task < end; ++task) {
      const auto [row, key_head] = std::div(task, call.key_heads);
      keys.load(k[row][key_head]);
      values.load(v[row][key_head]);
      for (std::int64_t head = key_head * call.group; head < (key_head + 1) * call.group; ++head) {
        for (std::int64_t first = 0; first < call.queries; first += kTile) attend(row, head, first);
      }
    }
  });
  return {output, log_sum_exp};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_backward_kernel(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& log_sum_exp,
    double dropout, bool is_causal, const std::optional<at::Tensor>& mask,
    std::optional<double> scale) {
  const auto is_like_query = [&](const at::Tensor& tensor, std::size_t dims) {
    return tensor.defined() && tensor.scalar_type() == at::kFloat &&
           tensor.sizes() == query.sizes().slice(0, dims);
  };
  if (!takes_tiles(query, key, value, dropout, mask) || !is_like_query(gradient, 4) ||
      !is_like_query(output, 4) || output.stride(3) != 1 || !is_like_query(log_sum_exp, 3)) {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, log_sum_exp, dropout, is_causal, mask, scale);
  }
  const Attention call(query, key, is_causal, scale);
  const at::Tensor dense_gradient = gradient.stride(3) == 1 ? gradient : gradient.contiguous();
  const std::tuple results(empty_heads(query.sizes()), empty_heads(key.sizes()),
                           empty_heads(key.sizes()));
  const ConstHeads q = query.accessor<const float, 4>();
  const ConstHeads k = key.accessor<const float, 4>();
  const ConstHeads v = value.accessor<const float, 4>();
  const ConstHeads out = output.accessor<const float, 4>();
  const ConstHeads d_out = dense_gradient.accessor<const float, 4>();
  const auto logs = log_sum_exp.accessor<const float, 3>();
  Heads d_q = std::get<0>(results).accessor<float, 4>();
  Heads d_k = std::get<1>(results).accessor<float, 4>();
  Heads d_v = std::get<2>(results).accessor<float, 4>();

  parallel_for(call.tasks, 1, [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t width = call.width;
    const RowTiles keys(call.keys, width);
    const ColumnTiles key_columns(call.keys, width);
    const RowTiles values(call.keys, width);
    const RowTiles d_keys(call.keys, width);
    const RowTiles d_values(call.keys, width);
    const RowTiles queries(kTile, width);
    const ColumnTiles query_columns(kTile, width);
    const RowTiles d_result(kTile, width);
    const ColumnTiles d_result_columns(kTile, width);
    const ColumnTiles d_queries(kTile, width);
    const RowTiles scores(kTile, kTile);
    const RowTiles d_scores(kTile, kTile);
    const auto attend = [&](std::int64_t row, std::int64_t head, std::int64_t first) {
      queries.load(q[row][head], first, call.scale);
      query_columns.load(q[row][head], first, call.scale);
      d_result.load(d_out[row][head], first);
      d_result_columns.load(d_out[row][head], first);
      std::array<float, kTile> tile_logs{};
      std::array<float, kTile> delta{};
      for (std::int64_t i = 0; i < std::min(kTile, call.queries - first); ++i) {
        const auto size = static_cast<std::size_t>(width);
        tile_logs[i] = logs[row][head][first + i];
        delta[i] = loops::dot({out[row][head][first + i].data(), size},
                              {d_out[row][head][first + i].data(), size});
      }
      for (std::int64_t tile = 0; tile < call.tiles_seen(first); ++tile) {
        call.score(keys, tile, query_columns, first, scores[0]);
        tile_product(kTile, width, kTile, values[tile], d_result_columns[0], d_scores[0], false);
        loops::softmax_columns_backward({scores[0], scores[1]}, {d_scores[0], d_scores[1]},
                                        tile_logs, delta);
        tile_product(kTile, kTile, width, scores[0], d_result[0], d_values[tile], true);
        tile_product(kTile, kTile, width, d_scores[0], queries[0], d_keys[tile], true);
        tile_product(width, kTile, kTile, key_columns[tile], d_scores[0], d_queries[0], tile > 0);
      }
      d_queries.store(d_q[row][head], first, call.scale);
    };
    for (std::int64_t task = begin; task < end; ++task) {
      const auto [row, key_head] = std::div(task, call.key_heads);
      keys.load(k[row][key_head]);
      key_columns.load(k[row][key_head]);
      values.load(v[row][key_head]);
      d_keys.clear();
      d_values.clear();
      for (std::int64_t head = key_head * call.group; head < (key_head + 1) * call.group; ++head) {
        for (std::int64_t first = 0; first < call.queries; first += kTile) attend(row, head, first);
      }
      d_keys.store(d_k[row][key_head]);
      d_values.store(d_v[row][key_head]);
    }
  });
  return results;
}

}  // namespace

void add_attention_kernels(torch::Library& cpu) {
  cpu.impl("_scaled_dot_product_flash_attention_for_cpu", TORCH_FN(attention_kernel));
  cpu.impl("_scaled_dot_product_flash_attention_for_cpu_backward",
           TORCH_FN(attention_backward_kernel));
}

}  // namespace muster::core
