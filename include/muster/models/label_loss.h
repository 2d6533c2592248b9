#pragma once

#include <muster/loss.h>

#include <muster/models/language_model.h>

namespace muster::models {

/// The loss of predicting each of `labels` from the position that it stands at. A model with an
/// encoder reads `input` there, and the labels before each in its decoder.
torch::Tensor label_loss(LanguageModel& model, const Tokens& input, const torch::Tensor& labels,
                         LossReduction reduction = LossReduction::kMean);

}  // namespace muster::models
