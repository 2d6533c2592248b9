#include "offload/dispatch.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/passes/tensorexpr_fuser.h>

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "core/io/archived.h"
#include "core/model/match.h"
#include "core/model/placer.h"
#include "core/quant/quantized.h"
#include "core/tensor/init/deferred.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/tie_weights.h"
#include "core/tensor/views.h"
#include "core/torch/cpu_allocator.h"
#include "offload/placement.h"
#include "offload/providers.h"
#include "offload/scratch_file.h"
#include "offload/shared_storage.h"

namespace muster::offload {
namespace {

using core::Archived;
using core::ModelTensor;

template <typename Visit>
void for_each_twin(const ModelTensor& entry, const Visit& visit) {
  visit(entry.tensor);
  for (const at::Tensor& twin : entry.twins) visit(twin);
}

/// One run of `dispatch`. Its vectors go by `ModelTensor::index`.
class Dispatch {
 public:
  Dispatch(ModuleRef model, const DeviceMap& map, const DispatchOptions& options)
      : model_(model),
        options_(options),
        named_tensors_(model),
        placements_(decide_placements(model, named_tensors_, map, options)),
        stored_(placements_.size()),
        unpacked_(placements_.size()),
        shares_storage_(placements_.size()),
        keeps_sharing_(placements_.size()) {
    for (const ModelTensor& entry : named_tensors_.tensors) {
      if (const auto archived = Archived::of(entry.tensor)) {
        stored_[entry.index] = archived->locate(entry.name(), entry.tensor);
      } else if (core::provider_of(entry.tensor) && !core::Pending::of(entry.tensor)) {
        fail("'{}' is dispatched or sharded already; build the model again for another device map",
             entry.name());
      }
    }
    find_shared_storages();
  }

  void match(const PrepareOptions& weights) {
    const core::Checkpoint checkpoint = core::Checkpoint::open(weights.weights);
    const core::Match match = core::match_checkpoint(checkpoint, named_tensors_, weights);
    checkpoint.verify();
    for (std::size_t i = 0; i < stored_.size(); ++i) {
      if (match.sources[i] == nullptr) continue;
      (named_tensors_.tensors[i].quantized.defined() ? unpacked_ : stored_)[i] = *match.sources[i];
    }
    for (const Sharers& sharers : storages_) {
      const auto is_loaded = [&](const ModelTensor* entry) {
        return follow(*entry, sharers, match);
      };
      if (std::ranges::count_if(sharers, is_loaded) == std::ssize(sharers)) {
        replaced_.emplace_back(sharers.front()->tensor.storage().getWeakStorageImpl(), &sharers);
      }
    }
  }

  /// Writes the weights that go to disk and are in no file yet.
  void spill() {
    std::vector<const ModelTensor*> homeless;
    for (const ModelTensor& entry : named_tensors_.tensors) {
      if (placements_[entry.index].rest == Placement::Rest::kOnDisk && !stored_[entry.index]) {
        homeless.push_back(&entry);
      }
    }
    if (homeless.empty()) return;
    if (options_.offload_folder.empty()) {
      fail(
          "the device map puts '{}' on disk, but no checkpoint holds it as it is to be used ({} "
          "such tensors in all); name an offload_folder to write them to",
          homeless.front()->name(), homeless.size());
    }
    ScratchFile file(options_.offload_folder);
    for (const ModelTensor* entry : homeless) {
      const Placement& placement = placements_[entry->index];
      file.append({entry->name(), placement.storage_dtype.value_or(placement.dtype),
                   entry->tensor.sizes().vec()},
                  origin_of(*entry));
    }
    const std::vector<core::StoredTensor> written = std::move(file).finish();
    for (std::size_t i = 0; i < written.size(); ++i) stored_[homeless[i]->index] = written[i];
  }

  void place_residents() {
    std::unordered_map<c10::Device, core::TensorPlacer> placers;
    for (const ModelTensor& entry : named_tensors_.tensors) {
      const Placement& placement = placements_[entry.index];
      if (placement.is_fetched()) continue;
      const c10::InferenceMode as_it_was_made(entry.tensor.is_inference());
      const bool is_plain = !shares_storage_[entry.index] && entry.tensor.is_contiguous();
      const bool is_read = stored_[entry.index] || unpacked_[entry.index];
      if (keeps_sharing_[entry.index] && !(is_plain && is_read)) {
        move_as_it_is(entry, placers.try_emplace(placement.device, placement.device).first->second);
        continue;
      }
      const at::Tensor values = origin_of(entry).whole(placement.device, placement.dtype);
      if (is_read && can_keep_storage(entry)) {
        core::unbind(entry.tensor.storage(), core::take_memory(values.storage()));
      } else {
        rebind(entry, values);
      }
    }
  }

  void place_fetched(c10::Device device) {
    std::vector<const ModelTensor*> entries;
    std::vector<Fetcher::Weight> weights;
    for (const ModelTensor& entry : named_tensors_.tensors) {
      const Placement& placement = placements_[entry.index];
      if (placement.is_fetched() && placement.device == device) entries.push_back(&entry);
    }
    if (entries.empty()) return;
    weights.reserve(entries.size());
    for (const ModelTensor* entry : entries) {
      weights.push_back({.source = resting_place_of(*entry),
                         .count = entry->tensor.numel(),
                         .dtype = placements_[entry->index].dtype,
                         .names = entry->names.size()});
    }
    const auto fetcher = std::make_shared<Fetcher>(
        device, room_on(device, model_, named_tensors_, placements_, options_), options_.prefetch,
        std::move(weights));
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const ModelTensor& entry = *entries[i];
      if (!can_keep_storage(entry)) {
        rebind(entry, core::make_hollow({entry.tensor.numel()}, {1}, placements_[entry.index].dtype,
                                        device));
      }
      Offloaded::bind(entry.tensor.storage(), entry.name(), fetcher, i);
    }
    // Only now has the model let go of the old memory, so one weight at a time is there twice.
    if (options_.pin_memory && device.is_cuda()) fetcher->pin_sources();
  }

  void place_quantized() const {
    for (const ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.quantized.defined()) continue;
      core::Quantized::follow_packed(
          entry.quantized, options_.compute_dtype.value_or(entry.quantized.scalar_type()));
    }
  }

  void forget_old_memory() const {
    for (const ModelTensor& entry : named_tensors_.tensors) for_each_twin(entry, core::forget_base);
    for (const auto& [old, sharers] : replaced_) {
      const ModelTensor& entry = *sharers->front();
      const c10::Storage storage(old.lock());
      if (storage && !core::is_on(entry.tensor, storage)) abandon(storage, entry.name());
    }
  }

  std::vector<c10::Device> devices() const {
    std::vector<c10::Device> all;
    for (const Placement& placement : placements_) {
      if (std::ranges::find(all, placement.device) == all.end()) all.push_back(placement.device);
    }
    return all;
  }

  bool fetches() const { return std::ranges::any_of(placements_, &Placement::is_fetched); }

  /// The tensors are there already, but a module may do more: an RNN packs its weights for cuDNN.
  void finish_plain_move() const {
    if (model_.script() != nullptr || placements_.empty() || placements_.front().device.is_cpu()) {
      return;
    }
    const_cast<torch::nn::Module&>(model_.get()).to(placements_.front().device);
  }

  void intercept() const {
    const bool may_move = !fetches();
    for (const ModelTensor& entry : named_tensors_.tensors) {
      if (!core::provider_of(entry.tensor)) Resident::bind(entry.tensor.storage(), may_move);
      for_each_twin(entry, core::intercept_wherever_used);
    }
    // Its kernels would read weights past the dispatcher.
    if (model_.script() != nullptr) torch::jit::setTensorExprFuserEnabled(false);
  }

 private:
  /// The tensors on one storage.
  using Sharers = std::vector<const ModelTensor*>;

  /// Lets a view that the checkpoint lacks have the values of what it views. Returns whether the
  /// tensor gets its values from the checkpoint, either way.
  bool follow(const ModelTensor& entry, const Sharers& sharers, const core::Match& match) {
    if (match.sources[entry.index] != nullptr) return true;
    if (keeps_sharing_[entry.index]) return false;
    for (const ModelTensor* owner : sharers) {
      const core::StoredTensor* source = match.sources[owner->index];
      if (const auto found = source ? locate_view(entry, *owner, *source) : std::nullopt) {
        stored_[entry.index] = found;
        return true;
      }
    }
    return false;
  }

  void find_shared_storages() {
    std::unordered_map<const void*, std::size_t> places;
    for (const ModelTensor& entry : named_tensors_.tensors) {
      const auto [place, is_new] =
          places.emplace(entry.tensor.storage().unsafeGetStorageImpl(), storages_.size());
      if (is_new) storages_.emplace_back();
      storages_[place->second].push_back(&entry);
    }
    for (const Sharers& entries : storages_) {
      const c10::Device device = placements_[entries.front()->index].device;
      const bool moves_whole = std::ranges::all_of(entries, [&](const ModelTensor* entry) {
        const Placement& placement = placements_[entry->index];
        return !placement.is_fetched() && placement.device == device &&
               placement.dtype == entry->tensor.scalar_type();
      });
      for (const ModelTensor* entry : entries) {
        shares_storage_[entry->index] = entries.size() > 1;
        keeps_sharing_[entry->index] = moves_whole;
      }
    }
  }

  Source origin_of(const ModelTensor& entry) const {
    const auto& rounded_to = placements_[entry.index].storage_dtype;
    if (const auto& stored = stored_[entry.index]) return Source(*stored, rounded_to);
    if (const auto& stored = unpacked_[entry.index]) {
      return Source(core::Quantized::of(entry.quantized)
                        ->read_packed(*stored, entry.quantized.scalar_type()));
    }
    return Source(core::values_of(entry.tensor), rounded_to);
  }

  Source resting_place_of(const ModelTensor& entry) const {
    const Placement& placement = placements_[entry.index];
    if (placement.rest == Placement::Rest::kOnDisk) return origin_of(entry);
    // A type that is narrower in the file loses nothing by staying so.
    const auto& stored = stored_[entry.index];
    const bool is_narrower =
        stored && c10::elementSize(stored->spec.dtype) < c10::elementSize(placement.dtype);
    return Source(origin_of(entry).whole(
        placement.rest == Placement::Rest::kOnHost ? c10::Device(c10::kCPU) : placement.device,
        placement.storage_dtype.value_or(is_narrower ? stored->spec.dtype : placement.dtype)));
  }

  /// Where it can, a tensor keeps its storage, so that views which the model made of it follow.
  bool can_keep_storage(const ModelTensor& entry) const {
    const Placement& placement = placements_[entry.index];
    const at::Tensor& tensor = entry.tensor;
    return !shares_storage_[entry.index] && tensor.device() == placement.device &&
           tensor.scalar_type() == placement.dtype && tensor.is_contiguous() &&
           core::fills_its_storage(tensor);
  }

  /// Keeps the tensor's strides, and the memory that it shares with others.
  void move_as_it_is(const ModelTensor& entry, core::TensorPlacer& placer) const {
    if (const auto archived = Archived::of(entry.tensor)) archived->acquire(entry.tensor);
    placer.place(entry, /*keep_values=*/true);
    if (!stored_[entry.index]) return;
    const at::Tensor values = origin_of(entry).whole(c10::kCPU, entry.tensor.scalar_type());
    core::copy_into(entry.tensor.detach(), values.view(entry.tensor.sizes()));
  }

  /// Puts the tensor on the memory of `flat`.
  static void rebind(const ModelTensor& entry, const at::Tensor& flat) {
    for_each_twin(entry, [&](const at::Tensor& tensor) {
      const c10::InferenceMode as_it_was_made(tensor.is_inference());
      tensor.mutable_grad().reset();
      tensor.set_data(core::make_view(flat.storage(), tensor.sizes(),
                                      c10::contiguous_strides(tensor.sizes()),
                                      flat.storage_offset(), flat.scalar_type()));
    });
  }

  ModuleRef model_;
  const DispatchOptions& options_;
  core::NamedTensors named_tensors_;
  std::vector<Placement> placements_;
  std::vector<std::optional<core::StoredTensor>> stored_;
  /// For a packed tensor: where its weight is.
  std::vector<std::optional<core::StoredTensor>> unpacked_;
  /// Whether other tensors of the model are different views of its storage.
  std::vector<bool> shares_storage_;
  /// Whether all on its storage stay resident together, in the types that they have.
  std::vector<bool> keeps_sharing_;
  std::vector<Sharers> storages_;
  /// The storages, as they were before, whose tensors all get their values from the checkpoint.
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, const Sharers*>> replaced_;
};

}  // namespace

void dispatch(ModuleRef model, const DeviceMap& map, const PrepareOptions* weights,
              const DispatchOptions& options) {
  if (model.script() == nullptr) core::adopt_assigned_ties(model.get());
  {
    const core::NoInterception own_operators;
    Dispatch job(model, map, options);
    if (weights != nullptr) job.match(*weights);
    job.spill();
    // A model that starts on a GPU makes room there first.
    for (const c10::Device device : job.devices()) job.place_fetched(device);
    job.place_residents();
    job.place_quantized();
    job.forget_old_memory();
    const auto is_elsewhere = [&](const auto& entry) {
      return entry.second != map.begin()->second;
    };
    if (job.fetches() || std::ranges::any_of(map, is_elsewhere)) {
      job.intercept();
    } else {
      job.finish_plain_move();
    }
  }
  core::trim_cpu_allocator();
}

}  // namespace muster::offload
