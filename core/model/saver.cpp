#include "core/model/saver.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/io/checkpoint.h"
#include "core/io/writer.h"
#include "core/layout/sliced_storage.h"
#include "core/model/adapted_layers.h"
#include "core/quant/quantized.h"
#include "core/tensor/init/deferred.h"
#include "core/tensor/operator_call.h"
#include "core/text.h"
#include "core/torch/autocast.h"

namespace muster::core {

void collect_on_rank_0(ProcessGroup& process_group, const std::string& name, const Shard& shard,
                       const at::Tensor& values,
                       const std::function<void(const at::Tensor&)>& write) {
  const std::string tag = fmt::format("saving '{}'", name);
  const int rank = process_group.rank();
  const Layout layout = shard.flat_layout();
  const at::Tensor local = layout.replica_of(rank) == 0
                               ? shard.to_flat_layout(tag, values.detach()).reshape(-1)
                               : values;
  for (int part = 0; part < layout.parts(); ++part) {
    const int sender = layout.rank_of(part);
    if (sender == 0) {
      if (rank == 0) write(local);
      continue;
    }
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

namespace {

/// Brings a model's tensors to rank 0. All calls are collective.
class Collector {
 public:
  /// No file is made unless all ranks have come, and have all that they need.
  Collector(ProcessGroup& process_group, const NamedTensors& model, const ShardOf& shard_of)
      : process_group_(process_group),
        shard_of_(shard_of),
        failure_(process_group, "saving a model") {
    for (const ModelTensor& entry : model.tensors) {
      failure_.attempt([&] {
        const at::Tensor& tensor = entry.tensor;
        const bool is_whole = !provider_of(tensor) && !SlicedStorage::of(tensor);
        if (is_whole || shard_of(tensor) || is_dispatched(tensor) || Pending::of(tensor)) return;
        fail(
            "cannot save '{}': its shards are gone, or belong to another Accelerator; save with "
            "the "
            "one that prepared it, before free_memory()",
            entry.name());
      });
    }
    failure_.raise_if_any();
  }

  SharedFailure& failure() { return failure_; }

  void on_rank_0(const std::function<void()>& body) {
    if (process_group_.rank() == 0) failure_.attempt(body);
  }

  void for_each_piece(const ModelTensor& entry,
                      const std::function<void(const at::Tensor&)>& write) {
    if (entry.quantized.defined()) {
      ModelTensor packed = entry;
      packed.quantized.reset();
      const at::Tensor bytes = whole(packed);
      on_rank_0([&] {
        write(
            Quantized::of(entry.quantized)->packing().expand(bytes, entry.quantized.scalar_type()));
      });
    } else if (const Shard* shard = shard_of_(entry.tensor)) {
      collect_on_rank_0(process_group_, entry.name(), *shard, shard->local,
                        [&](const at::Tensor& piece) { on_rank_0([&] { write(piece); }); });
    } else if (is_dispatched(entry.tensor)) {
      on_rank_0([&] { write(entry.tensor.detach().clone()); });
    } else {
      on_rank_0([&] { write(values_of(entry.tensor)); });
    }
  }

  /// On the CPU. Undefined on the other ranks.
  at::Tensor whole(const ModelTensor& entry) {
    Tensors pieces;
    for_each_piece(entry, [&](const at::Tensor& piece) { pieces.push_back(flat_copy(piece)); });
    at::Tensor joined;
    on_rank_0([&] { joined = at::cat(pieces).view(entry.tensor.sizes()); });
    return joined;
  }

  /// The same pieces, with what the layer's adapter adds to them.
  void for_each_merged_piece(const ModelTensor& weight, const AdaptedLayer& layer,
                             const std::function<void(const at::Tensor&)>& write) {
    Adapter adapter = layer.adapter;
    adapter.down = whole(*layer.down);
    adapter.up = whole(*layer.up);
    at::Tensor left;
    on_rank_0([&] {
      const AutocastScope full_precision(c10::kCPU, std::nullopt);
      left = adapter.difference().reshape(-1);
    });
    for_each_piece(weight, [&](const at::Tensor& piece) {
      write(flat_copy(piece).add(left.narrow(0, 0, piece.numel())));
      left = left.slice(0, piece.numel());
    });
  }

 private:
  using Tensors = std::vector<at::Tensor>;

  static at::Tensor flat_copy(const at::Tensor& piece) {
    const NoInterception own_operators;
    return at::empty({piece.numel()}, piece.scalar_type()).copy_(piece.detach().reshape(-1));
  }

  ProcessGroup& process_group_;
  const ShardOf& shard_of_;
  SharedFailure failure_;
};

}  // namespace

void save_model(ProcessGroup& process_group, const NamedTensors& model, const ShardOf& shard_of,
                const std::filesystem::path& folder, const SaveModelOptions& options) {
  const auto type_of = [&](const ModelTensor& entry) {
    return stored_type(entry.shown().scalar_type(), options);
  };
  // By the name of the weight. Merged, that is no longer tied to any other.
  std::map<std::string, AdaptedLayer> adapted;
  for (const AdaptedLayer& layer : adapted_layers(model)) {
    for (const std::string& name : layer.down->names) {
      adapted.emplace(name.substr(0, name.rfind('.') + 1) + "weight", layer);
    }
  }
  std::vector<ModelTensor> tensors;
  for (const ModelTensor& entry : model.tensors) {
    if (entry.name().ends_with(kNonPersistent) || is_adapter_parameter(entry.tensor)) continue;
    std::array<bool, 2> is_stored{};
    for (const std::string& name : entry.names) {
      if (!std::exchange(is_stored.at(adapted.count(name)), true) || options.repeat_tied_weights) {
        tensors.emplace_back(entry).names = {name};
      }
    }
  }
  std::ranges::stable_sort(tensors, CheckpointWriter::comes_before, type_of);
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const ModelTensor& entry : tensors) {
    specs.push_back({entry.name(), type_of(entry), entry.shown().sizes().vec()});
  }

  Collector collector(process_group, model, shard_of);
  std::unique_ptr<CheckpointWriter> writer;
  const auto discard = [&] { writer.reset(); };
  const auto append = [&](const at::Tensor& piece) { writer->append(piece); };
  collector.on_rank_0(
      [&] { writer = std::make_unique<CheckpointWriter>(folder, specs, options.max_shard_bytes); });
  for (const ModelTensor& entry : tensors) {
    collector.failure().raise_if_any(discard);
    const auto layer = adapted.find(entry.name());
    layer == adapted.end() ? collector.for_each_piece(entry, append)
                           : collector.for_each_merged_piece(entry, layer->second, append);
  }
  collector.on_rank_0([&] { writer->publish(); });
  collector.failure().raise_if_any(discard);
}

void save_adapters(ProcessGroup& process_group, const NamedTensors& model, const ShardOf& shard_of,
                   const std::filesystem::path& folder) {
  const std::vector<AdaptedLayer> layers = adapted_layers(model);
  if (layers.empty()) fail("the model has no adapters to save; call add_lora() before prepare()");
  Collector collector(process_group, model, shard_of);
  TensorMap parameters;
  for (const AdaptedLayer& layer : layers) {
    for (const ModelTensor* entry : {layer.down, layer.up}) {
      parameters[entry->name()] = collector.whole(*entry);
    }
  }
  collector.on_rank_0([&] { write_peft(folder, peft_config(layers), parameters); });
  collector.failure().raise_if_any();
}

}  // namespace muster::core
