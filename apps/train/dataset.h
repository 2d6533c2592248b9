#pragma once

#include <muster/tensor_file.h>
#include <torch/types.h>

#include <functional>
#include <optional>

namespace muster::train {

/// The rows of a data file.
struct Dataset {
  std::size_t rows = 0;
  /// Gives the rows with those numbers.
  std::function<TensorMap(const at::Tensor&)> select;
  /// Gives the shape and a checksum of the rows, however the file stores them.
  std::function<std::string()> fingerprint;
  /// Only where a batch is padded to its longest row: gives the length of a row.
  std::function<std::int64_t(std::int64_t)> padded_length{};

  TensorMap get_batch(c10::ArrayRef<std::size_t> numbers) const {
    return select(at::tensor(std::vector<std::int64_t>(numbers.begin(), numbers.end())));
  }
  std::optional<std::size_t> size() const { return rows; }
};

/// Of those that are defined.
std::uint64_t checksum_of(const std::vector<at::Tensor>& tensors);

/// Takes that share of the rows out, from all over the data, and always the same ones.
Dataset hold_out(Dataset& dataset, double share);

/// Shuffles rows so that those of a batch have like lengths, and little padding.
class LengthSampler {
 public:
  /// `batch` counts the rows of all ranks.
  LengthSampler(const Dataset& dataset, std::int64_t batch)
      : length_(dataset.padded_length),
        rows_(static_cast<std::int64_t>(dataset.rows)),
        batch_(batch) {}

  void reset(std::optional<std::size_t> size);
  /// The whole order, and then nothing.
  std::optional<std::vector<std::size_t>> next(std::size_t /*count*/) {
    return std::exchange(order_, std::nullopt);
  }

 private:
  std::function<std::int64_t(std::int64_t)> length_;
  std::int64_t rows_;
  std::int64_t batch_;
  std::optional<std::vector<std::size_t>> order_;
};

}  // namespace muster::train
