#include "core/model/match.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "core/tensor/adapter.h"
#include "core/tensor/storage.h"
#include "core/tensor/views.h"
#include "core/text.h"

namespace muster::core {
namespace {

using Names = std::vector<std::string>;

std::map<std::string, const StoredTensor*> by_model_name(const Checkpoint& checkpoint,
                                                         const PrepareOptions& options) {
  std::map<std::string, const StoredTensor*> offered;
  for (const StoredTensor& stored : checkpoint.tensors) {
    const std::string name = options.rename ? options.rename(stored.spec.name) : stored.spec.name;
    if (matches_any(options.ignore, name)) continue;
    if (const auto [other, is_new] = offered.emplace(name, &stored); !is_new) {
      fail("'{}' and '{}' in {} would both be loaded as '{}'; keep one of them",
           other->second->spec.name, stored.spec.name, checkpoint.path.string(), name);
    }
  }
  return offered;
}

/// Refuses conversions that lose more than precision. Whole numbers in place of real weights are
/// quantised ones, which mean nothing without their scales.
bool converts(at::ScalarType from, const ModelTensor& to) {
  const at::ScalarType dtype = to.shown().scalar_type();
  if (at::isComplexType(from)) return at::isComplexType(dtype);
  const bool from_exact = at::isIntegralType(from, /*includeBool=*/true);
  const bool to_exact = at::isIntegralType(dtype, /*includeBool=*/true);
  return from_exact ? to_exact || !to.is_parameter : !to_exact;
}

bool same_values(const StoredTensor& first, const StoredTensor& second, at::ScalarType dtype) {
  // Python stores a tied weight once, under both names.
  if (first.file == second.file && first.offset == second.offset &&
      first.strides == second.strides && first.spec.dtype == second.spec.dtype) {
    return true;
  }
  bool same = true;
  for_each_piece(first.spec.count(), dtype, [&](std::int64_t start, std::int64_t count) {
    const at::Tensor both = at::empty({2, count}, dtype);
    read_elements(first, start, both[0]);
    read_elements(second, start, both[1]);
    same &= std::memcmp(both[0].const_data_ptr(), both[1].const_data_ptr(), both[0].nbytes()) == 0;
  });
  return same;
}

/// Tables that a constructor computes and Python's models do not save, by their usual names, and a
/// counter that older files lack. LibTorch has no way to mark a buffer as such.
bool is_usually_unsaved(const std::string& name) {
  static const Names patterns = {"*.num_batches_tracked",
                                 "*.inv_freq",
                                 "*.original_inv_freq",
                                 "*.cos_cached",
                                 "*.sin_cached",
                                 "*.freqs_cis",
                                 "*.position_ids",
                                 "*.token_type_ids",
                                 "*.causal_mask",
                                 "*.attn_mask",
                                 "*.attention_mask",
                                 "*.masked_bias",
                                 "*attn.bias",
                                 "*attn.mask",
                                 "*attention.bias",
                                 "*attention.mask"};
  return matches_any(patterns, "." + name);
}

/// Whether it gets its values as a part of a tensor that is loaded.
bool views_a_loaded_one(const ModelTensor& view, const NamedTensors& model, const Match& match) {
  return std::ranges::any_of(model.tensors, [&](const ModelTensor& owner) {
    if (match.sources[owner.index] == nullptr || !is_on(owner.tensor, view.tensor.storage())) {
      return false;
    }
    const auto [first, end] = byte_span(view.tensor);
    const auto [owners_first, owners_end] = byte_span(owner.tensor);
    return owners_first <= first && end <= owners_end;
  });
}

bool may_be_missing(const ModelTensor& wanted, const NamedTensors& model, const Match& match,
                    const PrepareOptions& options) {
  if (has_name_like(options.allow_missing, wanted) || is_adapter_parameter(wanted.tensor)) {
    return true;
  }
  return !wanted.is_parameter &&
         (wanted.tensor.numel() == 0 || wanted.name().ends_with(kNonPersistent) ||
          has_name_like(options.ignore, wanted) ||
          std::ranges::any_of(wanted.names, is_usually_unsaved) ||
          views_a_loaded_one(wanted, model, match));
}

/// The first few, and how many more there are.
std::string excerpt_of(const Names& all, std::string_view separator) {
  constexpr std::size_t kMaxShown = 6;
  const auto shown = std::span(all).first(std::min(all.size(), kMaxShown));
  std::string text = fmt::format("{:.300}", fmt::join(shown, separator));
  if (all.size() > kMaxShown) {
    text += fmt::format("{}and {} more", separator, all.size() - kMaxShown);
  }
  return text;
}

/// See Note [Assigned ties].
void refuse_orphans(const Checkpoint& checkpoint, const NamedTensors& model, const Match& match) {
  for (const ModelTensor& wanted : model.tensors) {
    const StoredTensor* own = match.sources[wanted.index];
    const auto has_its_values = [&](std::size_t other) {
      return match.sources[other] != nullptr &&
             same_values(*own, *match.sources[other], wanted.shown().scalar_type());
    };
    const std::vector<std::size_t>& ties = wanted.suspected_ties;
    if (own == nullptr || ties.empty() || std::ranges::any_of(ties, has_its_values)) continue;
    fail(
        "no member holds '{}', and two hold '{}', as after an assignment, so what {} has for the "
        "first would never be used. Tie them with muster::tie_weights; if they are not tied, keep "
        "the result of register_parameter in a member",
        wanted.name(), model.tensors[ties.front()].name(), checkpoint.path.string());
  }
}

struct Problems {
  Names missing;
  Names unexpected;
  Names misshapen;

  void throw_if_any(const Checkpoint& checkpoint) const {
    std::string text;
    if (!missing.empty()) {
      text += fmt::format("\n  missing from the checkpoint: {}", excerpt_of(missing, ", "));
    }
    if (!unexpected.empty()) {
      text += fmt::format("\n  unexpected in the checkpoint: {}", excerpt_of(unexpected, ", "));
    }
    if (!misshapen.empty()) text += "\n  " + excerpt_of(misshapen, "\n  ");
    if (text.empty()) return;
    fail(
        "{} does not fit the model:{}\nCheck that they belong together. A difference that is meant "
        "goes in the rename, ignore or allow_missing option.",
        checkpoint.path.string(), text);
  }
};

}  // namespace

Match match_checkpoint(const Checkpoint& checkpoint, const NamedTensors& model,
                       const PrepareOptions& options) {
  auto offered = by_model_name(checkpoint, options);
  Match match;
  Problems problems;
  std::vector<std::pair<const ModelTensor*, const StoredTensor*>> second_copies;

  for (const ModelTensor& wanted : model.tensors) {
    const StoredTensor*& source = match.sources.emplace_back();
    for (const std::string& name : wanted.names) {
      const auto entry = offered.extract(name);
      if (entry.empty()) continue;
      const TensorSpec& spec = entry.mapped()->spec;
      if (spec.shape != wanted.shown().sizes() || !converts(spec.dtype, wanted)) {
        problems.misshapen.push_back(fmt::format(
            "{} is {} {} in the checkpoint, but {} {} in the model", name, dtype_text(spec.dtype),
            shape_text(spec.shape), dtype_text(wanted.shown().scalar_type()),
            shape_text(wanted.shown().sizes())));
      }
      if (source == nullptr) {
        source = entry.mapped();
      } else {
        second_copies.emplace_back(&wanted, entry.mapped());
      }
    }
  }
  for (const ModelTensor& wanted : model.tensors) {
    if (match.sources[wanted.index] == nullptr && !may_be_missing(wanted, model, match, options)) {
      problems.missing.push_back(wanted.name());
    }
  }
  for (const auto& [name, stored] : offered) problems.unexpected.push_back(name);
  problems.throw_if_any(checkpoint);
  refuse_orphans(checkpoint, model, match);

  for (const auto& [wanted, copy] : second_copies) {
    const StoredTensor& source = *match.sources[wanted->index];
    if (!same_values(source, *copy, wanted->shown().scalar_type())) {
      fail("'{}' and '{}' are tied in the model but differ in {}; untie them, or ignore one",
           source.spec.name, copy->spec.name, checkpoint.path.string());
    }
  }
  return match;
}

bool has_name_like(const std::vector<std::string>& patterns, const ModelTensor& tensor) {
  return std::ranges::any_of(tensor.names,
                             [&](const std::string& name) { return matches_any(patterns, name); });
}

}  // namespace muster::core
