#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

// LibTorch's archives, which hold what an optimizer's own `save` writes.
namespace muster::state {

/// As bytes.
at::Tensor archive_of(const torch::optim::Optimizer& optimizer);

/// Its tensors go to where the optimizer's parameters are.
torch::serialize::InputArchive open_archive(const at::Tensor& bytes,
                                            const torch::optim::Optimizer& optimizer);

/// What an optimizer has of one parameter on this rank.
struct HeldPart {
  /// Of the whole.
  std::vector<std::int64_t> shape;
  /// The first element and the count of a flat shard. Empty if it has the whole.
  std::optional<std::pair<std::int64_t, std::int64_t>> shard;

  bool operator==(const HeldPart&) const = default;
};

/// The same from the archives of all ranks under another sharding. `held` goes by group. Throws if
/// it cannot be told how their tensors belong to the parameters.
torch::serialize::InputArchive reshard_archives(const std::vector<at::Tensor>& bytes,
                                                const torch::optim::Optimizer& optimizer,
                                                const std::vector<std::vector<HeldPart>>& held);

}  // namespace muster::state
