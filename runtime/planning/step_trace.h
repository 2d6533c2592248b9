#pragma once

#include "runtime/planning/outline.h"

// One process's forward and backward pass, as a list of operators and the memory that they make.
namespace muster::planning {

struct TracedBuffer {
  enum class Kind : std::uint8_t { kActivation, kWeight, kCast, kGradient };

  std::int64_t bytes = 0;
  Kind kind = Kind::kActivation;
  /// That which it is, or is a cast or a gradient of.
  std::size_t weight = kNone;
  /// It lives from this operator until before that one.
  std::size_t born = 0;
  std::size_t freed = kNone;
};

struct TracedOperator {
  enum class Kind : std::uint8_t {
    kProduct,
    kAttention,
    kLookup,
    /// It makes a lookup's gradient.
    kTable,
    /// Tensor parallelism has a rule for it.
    kSliceable,
    kOther
  };
  struct Operand {
    std::size_t buffer;
    /// Those that are read or written.
    std::int64_t bytes;
  };

  Kind kind = Kind::kOther;
  std::vector<Operand> inputs{};
  std::vector<Operand> outputs{};
  double flop = 0;
  /// On the CPU it first copies its inputs of another type.
  std::int64_t promoted_bytes = 0;
  /// The largest that it reads, itself or as a cast.
  std::size_t weight = kNone;
  /// For a product: the dimension of that which is summed over.
  std::int64_t summed_dim = -1;
  /// The pipeline's layer that it belongs to.
  std::size_t layer = 0;
  /// The weights whose gradients are complete after it.
  std::vector<std::size_t> arrivals{};
};

struct StepTrace {
  std::vector<TracedBuffer> buffers;
  std::vector<TracedOperator> operators;
  /// The first operator of the backward pass.
  std::size_t backward = 0;
  std::int64_t batch_bytes = 0;
  /// Whether any block has been computed again.
  bool is_checkpointed = false;

  /// Whether the forward pass leaves it to the backward pass.
  bool is_saved(const TracedBuffer& buffer) const {
    return buffer.born < backward && buffer.freed > backward;
  }
};

/// All that a trace depends on.
struct TraceKey {
  std::int64_t rows = 1;
  std::int64_t length = 0;
  bool checkpoints = false;
  std::optional<at::ScalarType> autocast;

  auto operator<=>(const TraceKey&) const = default;
};

StepTrace trace_step(const Outline& model, const TrainingStep& step, const TraceKey& key,
                     bool on_gpus);

}  // namespace muster::planning
