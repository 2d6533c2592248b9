#include <muster/models/label_loss.h>

namespace muster::models {

torch::Tensor label_loss(LanguageModel& model, const Tokens& input, const torch::Tensor& labels,
                         LossReduction reduction) {
  Tokens target;
  if (model.traits().has_encoder()) target.ids = decoder_ids_for(labels, model.traits());
  const auto [states, weight] = model.head_operands(model.last_states(input, target));
  return linear_cross_entropy(states, weight, labels,
                              {.ignore_index = kIgnoredLabel, .reduction = reduction});
}

}  // namespace muster::models
