#pragma once

#include <muster/loss.h>

#include <muster/models/language_model.h>
#include <muster/tensor_file.h>

namespace muster::models {

/// The loss of predicting each of `labels` from the position that it stands at. A model with an
/// encoder reads `input` there, and the labels before each in its decoder.
torch::Tensor label_loss(LanguageModel& model, const Tokens& input, const torch::Tensor& labels,
                         LossReduction reduction = LossReduction::kMean);

/// Takes rows of `ids` and `labels`, with a `mask` or their `lengths` if they are padded. Where a
/// model with no encoder is given lengths, it makes one row of them all, without the padding.
TensorMap pack_rows(const LanguageModel& model, TensorMap rows);
/// The input in what that returns.
Tokens tokens_of(const TensorMap& packed);

}  // namespace muster::models
