#include "runtime/models/frozen_base.h"

#include <ATen/ops/zeros.h>

#include <set>

#include "core/io/archived.h"
#include "core/model/adapted_layers.h"
#include "core/model/match.h"

namespace muster::detail {
namespace {

/// The sum of the elements' bits, to which each rank can add those that it has.
at::Tensor sum_of_bits(const at::Tensor& values) {
  constexpr std::int64_t kPieceElements = 1 << 18;
  const std::int64_t bytes = values.element_size();
  const at::Tensor bits = values.detach().reshape(-1).view(
      bytes == 1 ? at::kByte : (bytes == 2 ? at::kShort : at::kInt));
  at::Tensor sum = at::zeros({}, bits.options().dtype(at::kLong));
  for (const at::Tensor& piece : bits.split(kPieceElements)) sum.add_(piece.sum(at::kLong));
  return sum;
}

}  // namespace

std::vector<std::string> frozen_base(const core::NamedTensors& model,
                                     const PrepareOptions& options) {
  std::vector<std::string> names;
  if (core::adapted_layers(model).empty()) return names;
  for (const core::ModelTensor& entry : model.tensors) {
    const bool is_loaded =
        core::Archived::of(entry.tensor) ||
        (!options.weights.empty() && !core::has_name_like(options.allow_missing, entry));
    if (is_loaded && entry.is_parameter && !entry.tensor.requires_grad() &&
        !core::is_adapter_parameter(entry.tensor)) {
      names.push_back(entry.name());
    }
  }
  return names;
}

BaseChecksums base_checksums(core::ProcessGroup& world, const core::NamedTensors& model,
                             const core::ShardOf& shard_of, const std::vector<std::string>& names) {
  if (names.empty()) return {};
  const std::set<std::string> wanted(names.begin(), names.end());
  const at::Tensor sums = world.allocate(std::ssize(model.tensors), at::kLong).zero_();
  for (const core::ModelTensor& entry : model.tensors) {
    const core::Shard* shard = shard_of(entry.tensor);
    const int replica = shard != nullptr ? shard->layout.replica_of(world.rank()) : world.rank();
    const at::Tensor& own = shard != nullptr ? shard->local : entry.tensor;
    if (replica > 0 || own.numel() == 0 || !wanted.contains(entry.name())) continue;
    sums[static_cast<std::int64_t>(entry.index)].copy_(sum_of_bits(own));
  }
  world.run(core::all_reduce("the checksums of a frozen base", sums, Reduction::kSum));
  const at::Tensor on_host = sums.cpu();
  BaseChecksums checksums;
  for (const core::ModelTensor& entry : model.tensors) {
    if (!wanted.contains(entry.name())) continue;
    checksums[entry.name()] = on_host.const_data_ptr<std::int64_t>()[entry.index];
  }
  return checksums;
}

}  // namespace muster::detail
