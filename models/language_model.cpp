#include <muster/models/language_model.h>

#include <stdexcept>

namespace muster::models {

using torch::Tensor;

Encoded LanguageModel::encode(const Tokens& /*tokens*/) {
  throw std::logic_error(name() + " has no encoder");
}

Tensor LanguageModel::last_states(const Tokens& input, const Tokens& target) {
  if (!traits_.has_encoder()) return decode({.tokens = input});
  return decode({.tokens = target, .encoded = encode(input)});
}

Tensor LanguageModel::head(const Tensor& states) {
  const HeadOperands operands = head_operands(states);
  return torch::linear(operands.states, operands.weight);
}

Tensor LanguageModel::logits(const Tokens& input, const Tokens& target) {
  return head(last_states(input, target));
}

Tensor next_labels(const Tensor& labels) {
  return torch::constant_pad_nd(labels.slice(1, 1), {0, 1}, kIgnoredLabel);
}

Tensor decoder_ids_for(const Tensor& labels, const TextTraits& traits) {
  const Tensor ids =
      torch::constant_pad_nd(labels.slice(1, 0, -1), {1, 0}, traits.decoder_start_token.value());
  return ids.masked_fill(ids.eq(kIgnoredLabel), traits.pad_token);
}

}  // namespace muster::models
