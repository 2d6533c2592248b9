#include "models/attention.h"

#include <algorithm>

namespace muster::models {

using torch::Tensor;

KeysAndValues LayerCache::extend(const KeysAndValues& fresh) {
  const std::int64_t total = length_ + fresh.keys.size(2);
  const auto append = [&](Tensor& room, const Tensor& more) {
    if (!room.defined() || room.size(2) < total) {
      // Growing by half keeps the copying linear in the length.
      const Tensor larger =
          more.new_empty({more.size(0), more.size(1), total + (total / 2), more.size(3)});
      if (room.defined()) larger.slice(2, 0, length_).copy_(room.slice(2, 0, length_));
      room = larger;
    }
    room.slice(2, length_, total).copy_(more);
    return room.slice(2, 0, total);
  };
  KeysAndValues all{append(room_.keys, fresh.keys), append(room_.values, fresh.values)};
  length_ = total;
  return all;
}

LayerCache& Cache::layer(std::size_t index) {
  layers_.resize(std::max(layers_.size(), index + 1));
  return layers_[index];
}

LayerCache* layer_cache(const DecoderInput& input, std::size_t layer) {
  return input.cache != nullptr ? &input.cache->layer(layer) : nullptr;
}

std::int64_t cached_length(const DecoderInput& input) {
  return input.cache != nullptr ? input.cache->length() : 0;
}

Tensor positions_of(const DecoderInput& input) {
  if (input.positions.defined()) return input.positions;
  const Tensor& ids = input.tokens.ids;
  const std::int64_t past = cached_length(input);
  return torch::arange(past, past + ids.size(1), ids.options()).unsqueeze(0);
}

Tensor split_heads(const Tensor& x, std::int64_t heads) {
  return x.unflatten(2, {heads, -1}).transpose(1, 2);
}

Tensor join_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }

CausalMask::CausalMask(const DecoderInput& input) {
  const auto& [ids, mask] = input.tokens;
  const std::int64_t past = cached_length(input);
  const std::int64_t length = ids.size(1);
  if (!mask.defined() && (past == 0 || length == 1)) return;
  allowed_ = torch::ones({length, past + length}, ids.options().dtype(torch::kBool)).tril(past);
  if (mask.defined()) allowed_ = allowed_.logical_and(mask.unsqueeze(1).unsqueeze(1));
}

Tensor CausalMask::attend(const Tensor& queries, const KeysAndValues& seen, double scale,
                          double dropout) const {
  const bool is_causal = !allowed_.defined() && queries.size(2) > 1;
  const std::int64_t group = queries.size(1) / seen.keys.size(1);
  // Of CUDA's fused kernels, flash attention takes groups, but neither a mask nor float32. The
  // memory-efficient one takes those, but no groups.
  const bool is_half = seen.values.element_size() == 2;
  if (group > 1 && !queries.is_cpu() && (allowed_.defined() || !is_half)) {
    const auto repeated = [&](const Tensor& heads) {
      return heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
    };
    return attend(queries, {repeated(seen.keys), repeated(seen.values)}, scale, dropout);
  }
  return join_heads(torch::scaled_dot_product_attention(
      queries, seen.keys, seen.values, allowed_.defined() ? std::optional(allowed_) : std::nullopt,
      dropout, is_causal, scale, /*enable_gqa=*/group > 1));
}

}  // namespace muster::models
