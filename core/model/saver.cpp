#include "core/model/saver.h"

#include <algorithm>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/io/checkpoint.h"
#include "core/io/writer.h"
#include "core/layout/sliced_storage.h"
#include "core/tensor/init/deferred.h"
#include "core/text.h"

namespace muster::core {

void collect_on_rank_0(ProcessGroup& process_group, const std::string& name, const Shard& shard,
                       const at::Tensor& values,
                       const std::function<void(const at::Tensor&)>& write) {
  const std::string tag = fmt::format("saving '{}'", name);
  const int rank = process_group.rank();
  const Layout layout = shard.flat_layout();
  const at::Tensor local =
      layout.replica_of(rank) == 0 ? shard.to_flat_layout(tag, values.detach()) : values;
  if (rank == 0) write(local);
  for (int part = 1; part < layout.parts(); ++part) {
    const int sender = layout.rank_of(part);
    for_each_piece(layout.count_of(part), local.scalar_type(),
                   [&](std::int64_t first, std::int64_t count) {
                     const at::Tensor piece = process_group.allocate(count, local.scalar_type());
                     if (rank == sender) piece.copy_(local.narrow(0, first, count));
                     process_group.run(transfer(tag, piece, sender, 0));
                     if (rank == 0) write(piece);
                   });
  }
}

at::ScalarType stored_type(at::ScalarType own, const SaveModelOptions& options) {
  if (options.dtype && !at::isFloatingType(*options.dtype)) {
    fail("cannot save weights as {}; choose a floating-point type", dtype_text(*options.dtype));
  }
  return at::isFloatingType(own) ? options.dtype.value_or(own) : own;
}

void save_model(ProcessGroup& process_group, const NamedTensors& model,
                const std::function<const Shard*(const at::Tensor&)>& shard_of,
                const std::filesystem::path& folder, const SaveModelOptions& options) {
  const auto type_of = [&](const ModelTensor& entry) {
    return stored_type(entry.tensor.scalar_type(), options);
  };
  std::vector<ModelTensor> tensors;
  for (const ModelTensor& entry : model.tensors) {
    if (entry.name().ends_with(kNonPersistent)) continue;
    for (std::size_t i = 0; i < (options.repeat_tied_weights ? entry.names.size() : 1); ++i) {
      tensors.emplace_back(entry).names = {entry.names[i]};
    }
  }
  std::ranges::stable_sort(tensors, CheckpointWriter::comes_before, type_of);
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  SharedFailure failure(process_group, "saving a model");
  for (const ModelTensor& entry : tensors) {
    specs.push_back({entry.name(), type_of(entry), entry.tensor.sizes().vec()});
    failure.attempt([&] {
      const at::Tensor& tensor = entry.tensor;
      const bool is_whole = !provider_of(tensor) && !SlicedStorage::of(tensor);
      if (is_whole || shard_of(tensor) || is_dispatched(tensor) || Pending::of(tensor)) return;
      fail(
          "cannot save '{}': its shards are gone, or belong to another Accelerator; save with the "
          "one that prepared it, before free_memory()",
          entry.name());
    });
  }
  // No file is made unless all ranks have come, and have all that they need.
  failure.raise_if_any();

  const auto on_rank_0 = [&](const std::function<void()>& body) {
    if (process_group.rank() == 0) failure.attempt(body);
  };
  std::unique_ptr<CheckpointWriter> writer;
  const auto discard = [&] { writer.reset(); };
  on_rank_0(
      [&] { writer = std::make_unique<CheckpointWriter>(folder, specs, options.max_shard_bytes); });
  for (const ModelTensor& entry : tensors) {
    failure.raise_if_any(discard);
    if (const Shard* shard = shard_of(entry.tensor)) {
      collect_on_rank_0(
          process_group, entry.name(), *shard, shard->local,
          [&](const at::Tensor& piece) { on_rank_0([&] { writer->append(piece); }); });
    } else if (is_dispatched(entry.tensor)) {
      on_rank_0([&] { writer->append(entry.tensor.detach().clone()); });
    } else {
      on_rank_0([&] { writer->append(values_of(entry.tensor)); });
    }
  }
  on_rank_0([&] { writer->publish(); });
  failure.raise_if_any(discard);
}

}  // namespace muster::core
