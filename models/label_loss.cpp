#include <ATen/ops/cat.h>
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

TensorMap pack_rows(const LanguageModel& model, TensorMap rows) {
  if (model.traits().has_encoder()) rows.erase("lengths");
  if (!rows.contains("lengths")) return rows;
  rows["lengths"] = rows.at("lengths").cpu().contiguous();
  const std::vector<std::int64_t> lengths = tokens_of(rows).lengths;
  for (const char* name : {"ids", "labels"}) {
    std::vector<torch::Tensor> parts;
    parts.reserve(lengths.size());
    for (const std::int64_t length : lengths) {
      parts.push_back(rows.at(name)[std::ssize(parts)].narrow(0, 0, length));
    }
    rows[name] = at::cat(parts).unsqueeze(0);
  }
  return rows;
}

Tokens tokens_of(const TensorMap& packed) {
  Tokens tokens{packed.at("ids"), packed.contains("mask") ? packed.at("mask") : torch::Tensor()};
  if (const auto lengths = packed.find("lengths"); lengths != packed.end()) {
    const auto* first = lengths->second.const_data_ptr<std::int64_t>();
    tokens.lengths.assign(first, first + lengths->second.numel());
  }
  return tokens;
}

}  // namespace muster::models
