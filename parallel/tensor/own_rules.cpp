#include "parallel/tensor/own_rules.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

#include <mutex>

#include "core/layout/operand_check.h"
#include "parallel/tensor/vocabulary.h"

namespace muster::tp {
namespace {

bool embedding_rule(core::OperatorCall& call) {
  const at::Tensor weight = call.arguments()[0].toTensor();
  const auto rows = core::vocabulary_rows(weight);
  if (!rows) return false;
  const at::Tensor ids = core::unsliced(call.arguments()[1].toTensor(), rules::gather_tag(call));
  const auto sliced = core::SlicedStorage::of(weight);
  core::spot_check_operand(ids, *sliced);
  // No rank would have an id that is out of range, so this gives LibTorch's error for it.
  at::embedding(at::zeros({1, 1}, weight.options()).expand({weight.size(0), 1}), ids);
  const OwnIds own(ids, *rows);
  const at::Tensor found = at::embedding(core::slice_of(weight)->local, own.ids);
  call.answer({rules::sum_over_ranks(found.masked_fill_(own.is_foreign.unsqueeze(-1), 0),
                                     {&sliced->group()})});
  return true;
}

// Each rank draws the whole mask, so their generators stay alike, and as one process's would.
bool dropout_rule(core::OperatorCall& call) {
  const auto arguments = call.arguments();
  const at::Tensor input = arguments[0].toTensor();
  if (!rules::activation_slice(input)) return false;
  const auto [factors, mask] = at::native_dropout(at::ones_like(input), arguments[1].toDouble(),
                                                  arguments[2].toOptional<bool>());
  call.answer({at::mul(input, factors), mask});
  return true;
}

rules::Rule find_own_rule(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  if (name == "aten::embedding") return embedding_rule;
  if (name == "aten::native_dropout") return dropout_rule;
  const bool attends = name.find("::_scaled_dot_product_") != std::string_view::npos &&
                       !name.ends_with("_math") && schema.overload_name().empty();
  return attends ? attention_rule : nullptr;
}

}  // namespace

void install_rules() {
  static std::once_flag once;
  std::call_once(once, [] {
    rules::install(core::SliceAxis::kTensor, find_own_rule);
    install_vocabulary_kernels();
  });
}

}  // namespace muster::tp
