#include "runtime/data/stock_loaders.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/mixed_seed.h"
#include "core/tensor/observer.h"
#include "core/tensor/storage.h"
#include "core/torch/default_generators.h"
#include "core/torch/samplers.h"
#include "runtime/ranks/prepared_parameters.h"

namespace muster::detail::stock_loaders {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_meta() && !tensor.is_quantized() && !tensor.is_nested();
}

std::uint64_t hash_of(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  const at::Tensor bytes = at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  return std::hash<std::string_view>()(
      {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

bool draws_from_rank(const core::OperatorCall& call) {
  return call.op().hasTag(at::Tag::nondeterministic_seeded) &&
         std::ranges::none_of(call.arguments(), &c10::IValue::isGenerator);
}

/// What one forward pass is given. Weights and noise are not, nor is what is computed from them.
class PassInput {
 public:
  /// Returns whether the results are computed from weights or noise.
  bool add(const core::OperatorCall& call) {
    ++operators_;
    const bool draws = draws_from_rank(call);
    bool is_in_model = false;
    call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
      is_in_model |= tensor.requires_grad() || is_computed(tensor);
    });
    if (!draws && !is_in_model) return false;
    has_noise_ |= !is_in_model;
    call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
      if ((draws && is_written) || !is_given(tensor)) return;
      hash_ = core::mixed_seed({hash_, hash_of(tensor)});
      has_tensors_ = true;
    });
    for (const c10::IValue& argument : call.arguments()) {
      if (argument.isDouble() || argument.isInt()) {
        hash_ = core::mixed_seed({hash_, c10::IValue::hash(argument)});
      }
    }
    return true;
  }

  void note_computed(const c10::IValue& value) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) note_computed(element);
    }
    if (!value.isTensor() || !is_plain(value.toTensor())) return;
    const c10::Storage& storage = value.toTensor().storage();
    computed_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }

  std::uint64_t hash() const { return hash_; }
  bool has_tensors() const { return has_tensors_; }
  bool has_noise() const { return has_noise_; }
  /// Whether so much has run that no backward pass is to be expected.
  bool is_overlong() const { return operators_ > (1 << 16); }

 private:
  bool is_computed(const at::Tensor& tensor) const {
    return is_plain(tensor) && computed_.contains(tensor.storage().unsafeGetStorageImpl());
  }
  bool is_given(const at::Tensor& tensor) const {
    return is_plain(tensor) && !is_computed(tensor) && !is_prepared_parameter(tensor) &&
           core::provider_of(tensor) == nullptr && tensor.is_leaf();
  }

  std::uint64_t hash_ = 0;
  int operators_ = 0;
  bool has_tensors_ = false;
  bool has_noise_ = false;
  /// The weak pointer keeps the address from being used again.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> computed_;
};

class PassRecorder final : public core::Observer {
 public:
  static PassRecorder& of_this_thread() {
    thread_local PassRecorder recorder;
    return recorder;
  }

  void start() {
    is_wanted_ = true;
    hashes_.clear();
    has_noise_ = false;
  }

  void note_sampling(bool gave_batch) {
    if (!is_wanted_ || hashes_.size() == 2 || core::GeneratorScope::is_open()) return;
    // A batch that the model took with no backward pass shows a loop that evaluates.
    is_evaluating_ = gave_batch && (is_evaluating_ || (pass_ && pass_->has_tensors()));
    // With workers, a sampler has ended some batches before its loop.
    const bool feeds = gave_batch || !has_sampled_;
    has_sampled_ |= gave_batch;
    pass_.reset();
    if (!feeds || is_evaluating_ || !c10::GradMode::is_enabled() || !any_prepared_parameter()) {
      return;
    }
    pass_.emplace();
    observe_this_thread();
  }

  void note_backward() {
    if (!is_done() && pass_->has_tensors()) {
      hashes_.push_back(pass_->hash());
      has_noise_ |= pass_->has_noise();
    }
    pass_.reset();
    has_sampled_ = is_evaluating_ = false;
  }

  /// Empty unless two passes have shown their rows. Then it starts afresh.
  std::optional<std::uint64_t> take() {
    if (hashes_.size() < 2) return std::nullopt;
    // The rows may have been drawn too, and then all that is left are the model's constants.
    const bool shows_rows = hashes_[0] != hashes_[1] || !has_noise_;
    const std::uint64_t both = core::mixed_seed({hashes_[0], hashes_[1]});
    start();
    return shows_rows ? std::optional(both) : std::nullopt;
  }

  bool is_done() const override { return !pass_ || pass_->is_overlong(); }
  bool before(const core::OperatorCall& call) override { return pass_->add(call); }
  void after(const c10::IValue& result) override {
    if (pass_) pass_->note_computed(result);
  }

 private:
  bool is_wanted_ = false;
  /// These two are about the time since the last backward pass.
  bool has_sampled_ = false;
  bool is_evaluating_ = false;
  std::optional<PassInput> pass_;
  std::vector<std::uint64_t> hashes_;
  bool has_noise_ = false;
};

/// Collective. Whether all ranks have one, and the same. It waits for no device.
bool is_same_everywhere(core::ProcessGroup& process_group, std::optional<std::uint64_t> hash) {
  // The largest of each byte, and of its complement, are complements only if all are equal.
  constexpr std::uint64_t kFull = ~std::uint64_t{0};
  const std::array<std::uint64_t, 2> own = {hash.value_or(kFull), hash ? ~*hash : kFull};
  const auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof(own)>>(own);
  std::vector<std::uint8_t> largest(bytes.begin(), bytes.end());
  core::any_rank(process_group, "comparing the rows of stock loaders", largest);
  return hash && std::ranges::equal(largest, bytes);
}

}  // namespace

void watch() {
  core::call_after_sampling(
      [](bool gave_batch) { PassRecorder::of_this_thread().note_sampling(gave_batch); });
  PassRecorder::of_this_thread().start();
}

void note_backward() { PassRecorder::of_this_thread().note_backward(); }

void require_own_rows(core::ProcessGroup& process_group) {
  if (!is_same_everywhere(process_group, PassRecorder::of_this_thread().take())) return;
  fail(
      "all {} ranks are training on the same rows, which come from torch::data::make_data_loader; "
      "give its dataset to Accelerator::prepare, and loop over the loader that this returns",
      process_group.size());
}

}  // namespace muster::detail::stock_loaders
