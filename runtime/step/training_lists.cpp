// Tensors that Training has from no model.

#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/variable.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/text.h"
#include "core/torch/model_autocast.h"
#include "runtime/optim/owners.h"
#include "runtime/step/training.h"
#include "runtime/step/training_settings.h"

namespace muster::detail {
namespace {

/// A graph may have saved the tensors already, and getting rank 0's values is not to spoil it.
void keeping_versions(const std::vector<at::Tensor>& tensors, const std::function<void()>& body) {
  std::vector<std::int64_t> versions(tensors.size());
  std::ranges::transform(tensors, versions.begin(), &at::Tensor::_version);
  body();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    c10::VariableVersion version = tensors[i].unsafeGetTensorImpl()->version_counter();
    version.set_version(versions[i]);
  }
}

void require_leaves(const std::vector<at::Tensor>& tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) fail("tensor {} of a prepared list is undefined", i);
    if (tensors[i].is_leaf()) continue;
    fail(
        "tensor {} of a prepared list, of shape {}, is computed from others, and would get no "
        "gradient; put its detach().requires_grad_() there",
        i, core::shape_text(tensors[i].sizes()));
  }
}

/// Collective.
void refuse_changed(core::ProcessGroup& ranks,
                    const std::vector<std::pair<at::Tensor, at::Tensor>>& used) {
  std::vector<std::uint8_t> flags = {std::ranges::any_of(used, [](const auto& entry) {
    const auto& [now, then] = entry;
    return !now.detach().allclose(then.to(now), 0, 0, /*equal_nan=*/true);
  })};
  core::any_rank(ranks, "following a prepared list", flags);
  if (flags.front() == 0) return;
  fail(
      "a new tensor of a prepared list differed between the ranks in a forward pass; call "
      "prepare(list) after changing the list, which gives all ranks rank 0's values");
}

}  // namespace

void Training::add_loose(const std::vector<at::Tensor>& tensors) {
  keeping_versions(tensors, [&] { models_.add_loose(tensors); });
  take_in_model(models_.catalogue().size() - 1);
}

void Training::add_list(std::vector<at::Tensor>& tensors) {
  if (const auto known = std::ranges::find(lists_, &tensors, &List::tensors);
      known != lists_.end()) {
    replace_list(*known, tensors);
    return;
  }
  require_leaves(tensors);
  if (std::ranges::any_of(tensors, [](const at::Tensor& one) { return !!owner_of(one); })) {
    fail(
        "a tensor of the list is prepared already; prepare a list before its optimizer, and leave "
        "out the parameters of prepared models");
  }
  add_loose(tensors);
  lists_.push_back({&tensors, models_.catalogue().size() - 1, input_.listing_of(tensors)});
  input_.add_model({});
  if (compute_type(settings()) && options_.autocast_after_prepare) core::heed_model_autocast();
}

void Training::follow_lists() {
  for (List& list : lists_) {
    const auto is_same = [](const at::Tensor& now, const auto& prepared) {
      return now.is_same(prepared.second);
    };
    if (!std::ranges::equal(*list.tensors, models_.catalogue()[list.place].parameters, is_same)) {
      replace_list(list, *list.tensors);
    }
  }
}

void Training::replace_list(List& list, const std::vector<at::Tensor>& tensors) {
  require_leaves(tensors);
  const bool is_mid_window =
      state_.awaits_batch() && state_.passes() != state_.passes_at_window_start();
  if (is_mid_window || state_.has_kept_back()) {
    fail(
        "a prepared list has changed while its gradients are being added up; change it after a "
        "step");
  }
  const std::vector<at::Tensor> old = models_.catalogue()[list.place].named_tensors.parameters;
  // The new tensors that a graph has been built on, each with the values that went into it.
  std::vector<std::pair<at::Tensor, at::Tensor>> used;
  for (const at::Tensor& tensor : tensors) {
    const auto is_it = [&](const at::Tensor& other) { return other.is_same(tensor); };
    if (std::ranges::any_of(old, is_it)) continue;
    if (torch::autograd::impl::try_get_grad_accumulator(tensor)) {
      used.emplace_back(tensor, tensor.detach().clone());
    }
    if (!owner_of(tensor)) continue;
    fail("a tensor of shape {} has come into a prepared list, but is prepared already elsewhere",
         core::shape_text(tensor.sizes()));
  }
  guard_.reset();
  probe_.reset();
  for (const at::Tensor& tensor : old) forget_owner(tensor);
  keeping_versions(tensors, [&] { models_.replace_loose(list.place, tensors); });
  std::erase_if(in_window_, [&](const at::Tensor& tensor) { return !models_.knows(tensor); });
  take_in_model(list.place);
  list.listing = input_.listing_of(tensors);
  refuse_changed(models_.process_group(), used);
}

std::function<void()> Training::reshape_lists(const ShapeOf& shape_of) {
  // Each tensor, with the memory that it does not have at present.
  using Swaps = std::vector<std::pair<at::Tensor, at::Tensor>>;
  std::vector<std::pair<List*, Swaps>> changes;
  for (List& list : lists_) {
    Swaps swaps;
    for (const auto& [name, tensor] : models_.catalogue()[list.place].parameters) {
      const auto shape = shape_of(list.place, name);
      if (shape && tensor.sizes() != at::IntArrayRef(*shape)) {
        swaps.emplace_back(tensor, at::zeros(*shape, tensor.options()));
      }
    }
    if (!swaps.empty()) changes.emplace_back(&list, std::move(swaps));
  }
  auto swap_all = [this, changes]() mutable {
    for (auto& [list, swaps] : changes) {
      // First, since what is hooked to a tensor knows its shape.
      replace_list(*list, {});
      for (auto& [tensor, other] : swaps) {
        tensor.mutable_grad().reset();
        tensor.set_data(std::exchange(other, tensor.variable_data()));
      }
      replace_list(*list, *list->tensors);
    }
  };
  swap_all();
  return swap_all;
}

}  // namespace muster::detail
