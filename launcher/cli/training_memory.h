#pragma once

#include <cstdint>
#include <vector>

// How much memory a rank needs for a model, activations aside.
namespace muster::cli {

/// In parameters.
struct ModelSize {
  /// FSDP's units, without the root unit.
  std::vector<std::uint64_t> units;
  std::uint64_t root = 0;
  std::uint64_t largest_tensor = 0;
  /// Whether the largest may serve twice, as a tied embedding does.
  bool may_be_tied = false;
  /// Of the tensors that are not trained and keep their type.
  std::uint64_t buffer_bytes = 0;

  std::uint64_t parameters() const;
};

enum class Use : std::uint8_t { kInference, kDdp, kFsdp, kFsdpOffloaded };

/// What the weights are kept and computed in.
struct Number {
  std::uint64_t bytes = 4;
  /// Whether operators compute on half-precision copies.
  bool is_mixed = false;
};

/// The peak of one rank's tensors, in bytes.
struct Footprint {
  /// Where it computes.
  std::uint64_t device = 0;
  /// What it keeps in the host's memory besides.
  std::uint64_t offloaded = 0;
};

/// Training is with Adam or AdamW, and FSDP is FULL_SHARD.
Footprint footprint(const ModelSize& model, Use use, Number number, std::uint64_t ranks);

}  // namespace muster::cli
