#include "parallel/tensor/vocabulary.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core/tensor/tensor_keys.h"

namespace muster::tp {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

class BelowVocabulary {
  c10::impl::ExcludeDispatchKeyGuard guard_{core::kVocabularyKey};
};

/// What a lookup keeps for its backward pass, beside its ids.
struct Lookup : torch::CustomClassHolder {
  core::Slicing slicing;
  core::Range rows;
  std::int64_t padding_id = -1;
};

struct SlicedEmbedding : torch::autograd::Function<SlicedEmbedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& ids, const c10::intrusive_ptr<Lookup>& lookup) {
    context->save_for_backward({ids});
    context->saved_data["lookup"] = c10::IValue::make_capsule(lookup);
    return at::embedding(weight, ids);
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const auto& lookup = static_cast<Lookup&>(*context->saved_data["lookup"].toCapsule());
    const at::Tensor ids =
        core::unsliced(context->get_saved_variables().front(), "all-gathering an embedding's ids");
    if (c10::GradMode::is_enabled()) {
      return {at::embedding_dense_backward(incoming.front(), ids, lookup.slicing.owners.size(),
                                           lookup.padding_id, /*scale_grad_by_freq=*/false),
              {},
              {}};
    }
    const core::LocalOperators local;
    const OwnIds own(ids, lookup.rows);
    // One more row takes what is not this rank's.
    const std::int64_t spare = lookup.rows.count;
    const at::Tensor targets =
        own.ids.masked_fill(own.is_foreign.logical_or(ids.eq(lookup.padding_id)), spare);
    const at::Tensor rows = at::embedding_dense_backward(
        core::unsliced(incoming.front(), "all-gathering the gradient of an embedding"), targets,
        spare + 1, spare, /*scale_grad_by_freq=*/false);
    return {core::make_sliced(rows.narrow(0, 0, spare), lookup.slicing), {}, {}};
  }
};

at::Tensor vocabulary_embedding(const at::Tensor& weight, const at::Tensor& ids,
                                c10::SymInt padding_id, bool scales_by_frequency, bool is_sparse) {
  const BelowVocabulary below;
  const auto rows = core::vocabulary_rows(weight);
  if (!rows || scales_by_frequency || !c10::GradMode::is_enabled() || !weight.requires_grad()) {
    return at::embedding_symint(weight, ids, std::move(padding_id), scales_by_frequency, is_sparse);
  }
  const auto lookup = c10::make_intrusive<Lookup>();
  lookup->slicing = core::slice_of(weight)->slicing;
  lookup->rows = *rows;
  lookup->padding_id = padding_id.expect_int();
  return SlicedEmbedding::apply(weight, ids, lookup);
}

/// A model's result must be an ordinary tensor. Its gradient is sliced again.
at::Tensor whole_logits(at::Tensor logits) {
  if (core::context_slice_of(logits)) return logits;
  const auto slice = core::slice_of(logits);
  core::unsliced(logits, "all-gathering the logits");
  if (!slice || !logits.requires_grad()) return logits;
  logits.register_hook([slicing = slice->slicing](const at::Tensor& gradient) {
    if (!gradient.defined() || c10::GradMode::is_enabled()) return gradient;
    const core::LocalOperators local;
    const at::Tensor part = core::local_part(gradient, slicing, "all-gathering a gradient");
    return core::make_sliced(part.clone(at::MemoryFormat::Contiguous), slicing);
  });
  return logits;
}

at::Tensor vocabulary_linear(const at::Tensor& input, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias) {
  const BelowVocabulary below;
  return whole_logits(at::linear(input, weight, bias));
}

at::Tensor vocabulary_matmul(const at::Tensor& left, const at::Tensor& right) {
  const BelowVocabulary below;
  return whole_logits(at::matmul(left, right));
}

}  // namespace

OwnIds::OwnIds(const at::Tensor& all, core::Range rows)
    : is_foreign(all.lt(rows.first).logical_or_(all.ge(rows.end()))) {
  ids = all.sub(rows.first).masked_fill_(is_foreign, 0);
}

void install_vocabulary_kernels() {
  // Never destroyed: operators may still run while the process exits.
  const auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, core::kVocabularyKey, __FILE__,
                              __LINE__);
  };
  static torch::Library* const others = library("_");
  static torch::Library* const aten = library("aten");
  others->fallback(torch::CppFunction::makeFallthrough());
  aten->impl("embedding", TORCH_FN(vocabulary_embedding));
  aten->impl("linear", TORCH_FN(vocabulary_linear));
  aten->impl("matmul", TORCH_FN(vocabulary_matmul));
}

}  // namespace muster::tp
