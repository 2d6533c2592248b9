#include "runtime/models/frozen_base.h"

#include <ATen/ops/zeros.h>

#include <set>

#include "core/comm/agreement.h"
#include "core/io/archived.h"
#include "core/model/adapted_layers.h"
#include "core/model/match.h"
#include "core/quant/quantized.h"

namespace muster::detail {

std::vector<std::string> frozen_base(core::ProcessGroup& world, const core::NamedTensors& model,
                                     const PrepareOptions& options) {
  const bool has_adapters = !core::adapted_layers(model).empty();
  bool has_quantized = false;
  std::vector<std::uint8_t> is_saved;
  is_saved.reserve(model.tensors.size());
  for (const core::ModelTensor& entry : model.tensors) {
    const auto quantized =
        entry.quantized.defined() ? core::Quantized::of(entry.quantized) : nullptr;
    has_quantized |= quantized != nullptr;
    const bool is_loaded =
        core::Archived::of(entry.tensor) || (quantized && quantized->is_archived()) ||
        (!options.weights.empty() && !core::has_name_like(options.allow_missing, entry));
    const bool is_adapted_base = has_adapters && entry.is_parameter &&
                                 !entry.tensor.requires_grad() &&
                                 !core::is_adapter_parameter(entry.tensor);
    is_saved.push_back(!is_loaded || (!is_adapted_base && !quantized));
  }
  if (!has_adapters && !has_quantized) return {};
  // A rank that has used a weight has taken it out of its model's file, and may have changed it.
  core::any_rank(world, "finding the weights of a frozen base", is_saved);
  std::vector<std::string> names;
  for (const core::ModelTensor& entry : model.tensors) {
    if (is_saved[entry.index] == 0) names.push_back(entry.name());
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
    const at::Tensor sum = sums[static_cast<std::int64_t>(entry.index)];
    if (!entry.quantized.defined()) {
      sum.copy_(core::sum_of_bits(own));
    } else if (shard == nullptr || shard->span().first == 0) {
      sum.copy_(core::Packing::checksum_in(own));
    }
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
