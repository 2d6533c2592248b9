#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/comm/process_group.h"

// Collectives that make the ranks' tensors alike, many at a time. Neither waits for a device.
namespace muster::core {

/// Gives all ranks the values that rank 0 has. Autograd does not notice, since a graph that is
/// still to be run may have saved the tensors.
void copy_from_rank_0(ProcessGroup& process_group, const std::string& tag,
                      const std::vector<at::Tensor>& tensors);

struct Offer {
  /// Its shape and type are the same on all ranks. Its values are not read.
  at::Tensor like;
  /// Undefined if this rank has none to offer.
  at::Tensor values;
};

/// For each offer that any rank makes, calls `take` with its index and the
/// values of the lowest such rank.
void take_lowest_offers(ProcessGroup& process_group, const std::string& tag,
                        const std::vector<Offer>& offers,
                        const std::function<void(std::size_t, const at::Tensor&)>& take);

/// Writes to a tensor of any layout and mode, behind autograd's back.
void overwrite(const at::Tensor& tensor, const at::Tensor& values);

}  // namespace muster::core
