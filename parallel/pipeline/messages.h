#pragma once

#include <muster/tensor_file.h>

#include <set>

#include "core/layout/sliced_tensor.h"

// Named tensors of any shapes, from one stage to another.
namespace muster::pp {

struct Message {
  TensorMap values;
  /// The names of those that need a gradient.
  std::set<std::string> differentiable{};
  /// Of those that share their memory with another.
  std::set<std::string> aliased{};
  /// For those of which `values` has this rank's positions, with the strides of the whole.
  std::map<std::string, std::pair<core::Slicing, std::vector<std::int64_t>>> slicings{};
  core::Work arrival{};

  /// Waits for the values. Call it once.
  TensorMap take();
};

/// A message that is ready to go. A tensor that is sliced along its sequence stays so, and each of
/// those ranks sends its part.
class PackedMessage {
 public:
  /// Collective among the ranks that have sliced the values in other ways.
  PackedMessage(const TensorMap& values, core::ProcessGroup& ranks);

  core::Work send(core::ProcessGroup& ranks, int destination, const std::string& tag) const;

 private:
  /// Their names, types and shapes.
  std::vector<std::uint8_t> header_;
  std::vector<at::Tensor> buffers_;
};

/// Waits for the header, and not for any device. `context` has the ranks that divide a sequence.
Message receive_message(core::ProcessGroup& ranks, int source, const std::string& tag,
                        core::ProcessGroup& context);

}  // namespace muster::pp
