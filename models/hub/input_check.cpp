#include "models/hub/input_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/error.h>

#include <algorithm>
#include <ranges>

namespace muster::hub {
namespace {

std::int64_t first_row_with(const at::Tensor& flags) {
  return flags.any(1).nonzero()[0].item<std::int64_t>();
}

}  // namespace

const at::Tensor& InputCheck::find(const TensorMap& tensors, const std::string& name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    refuse(fmt::format("it has no {}, only {}", name, std::views::keys(tensors)));
  }
  return found->second;
}

at::Tensor InputCheck::whole_numbers(const TensorMap& tensors, const std::string& name,
                                     at::IntArrayRef sizes) const {
  const at::Tensor& tensor = find(tensors, name);
  if (tensor.dim() != 2 || tensor.numel() == 0 || tensor.sizes().slice(0, sizes.size()) != sizes) {
    refuse(fmt::format("{} has the shape {}, but must be [{}, {}] and not empty", name,
                       tensor.sizes().vec(), sizes.empty() ? "rows" : std::to_string(sizes[0]),
                       sizes.size() < 2 ? "length" : std::to_string(sizes[1])));
  }
  at::Tensor whole = tensor.to(at::kLong);
  if (tensor.is_floating_point() && !whole.eq(tensor).all().item<bool>()) {
    refuse(name + " must hold whole numbers");
  }
  return whole;
}

at::Tensor InputCheck::mask(const TensorMap& tensors, const std::string& name,
                            const at::Tensor& ids) const {
  if (!tensors.contains(name)) return {};
  const at::Tensor numbers = whole_numbers(tensors, name, ids.sizes());
  if (numbers.ne(numbers.clamp(0, 1)).any().item<bool>()) {
    refuse(name + " must be 1 for a token and 0 for padding");
  }
  return numbers.ne(0);
}

void InputCheck::require_only(const TensorMap& tensors,
                              const std::vector<std::string>& known) const {
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::count(known, name) > 0) continue;
    refuse(
        fmt::format("it has {}, which would not be used; leave it out, or rename it: here the "
                    "model takes {}",
                    name, fmt::join(known, ", ")));
  }
}

void InputCheck::require_no_empty_row(const at::Tensor& mask) const {
  if (!mask.defined() || mask.any(1).all().item<bool>()) return;
  refuse(fmt::format("row {} is all padding; give it a token, or leave it out",
                     first_row_with(mask.any(1, /*keepdim=*/true).logical_not())));
}

void InputCheck::require_in_vocabulary(const char* what, const at::Tensor& ids,
                                       const models::TextTraits& model) const {
  const auto [lowest, highest] = at::aminmax(ids);
  const auto worst = (lowest.item<std::int64_t>() < 0 ? lowest : highest).item<std::int64_t>();
  if (worst >= 0 && worst < model.vocab_size) return;
  refuse(
      fmt::format("row {} has the {} {}, outside the model's vocabulary of {}; use the model's own "
                  "tokenizer, or a larger vocab_size",
                  first_row_with(ids.eq(worst)), what, worst, model.vocab_size));
}

void InputCheck::require_positions(std::int64_t length, const models::TextTraits& model) const {
  if (length <= model.max_positions.value_or(length)) return;
  refuse(fmt::format(R"(rows of {} tokens are longer than the model's {} positions ("{}" in its )"
                     "config); make them shorter",
                     length, *model.max_positions, model.positions_key));
}

void InputCheck::require_context(std::int64_t length, const models::TextTraits& model) const {
  require_positions(length, model);
  if (length <= model.context_length.value_or(length)) return;
  refuse(
      fmt::format("rows of {} tokens are longer than the model's {} positions; make them shorter, "
                  R"(or to teach it longer ones raise "max_position_embeddings")",
                  length, *model.context_length));
}

void InputCheck::refuse(const std::string& cause) const { throw Error(preface_ + ": " + cause); }

}  // namespace muster::hub
