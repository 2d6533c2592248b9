#include "models/attention.h"

#include <algorithm>

namespace muster::models {

using torch::Tensor;

namespace {

/// For `length` new tokens after `past` others. Undefined if plain causal attention does the same.
Tensor allowed_keys(std::int64_t length, std::int64_t past, const Tensor& mask,
                    std::optional<std::int64_t> window, c10::Device device) {
  const bool slides = window && *window < past + length;
  if (!mask.defined() && !slides && (past == 0 || length == 1)) return {};
  Tensor allowed =
      torch::ones({length, past + length}, torch::device(device).dtype(torch::kBool)).tril(past);
  if (!mask.defined()) return slides ? allowed.triu(past - *window + 1) : allowed;
  allowed = allowed.logical_and(mask.unsqueeze(1).unsqueeze(1));
  if (!slides) return allowed;
  // Padding takes no room in the window.
  const Tensor places = mask.cumsum(1).unsqueeze(1);
  return allowed.logical_and(
      (places.slice(2, past).unsqueeze(3) - places.unsqueeze(2)).lt(*window));
}

Tensor attend_under(const Tensor& allowed, const Tensor& queries, const KeysAndValues& seen,
                    double scale, double dropout) {
  const bool is_causal = !allowed.defined() && queries.size(2) > 1;
  const std::int64_t group = queries.size(1) / seen.keys.size(1);
  // Of CUDA's fused kernels, flash attention takes groups, but neither a mask nor float32. The
  // memory-efficient one takes those, but no groups.
  const bool is_half = seen.values.element_size() == 2;
  if (group > 1 && !queries.is_cpu() && (allowed.defined() || !is_half)) {
    const auto repeated = [&](const Tensor& heads) {
      return heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
    };
    return attend_under(allowed, queries, {repeated(seen.keys), repeated(seen.values)}, scale,
                        dropout);
  }
  return join_heads(torch::scaled_dot_product_attention(
      queries, seen.keys, seen.values, allowed.defined() ? std::optional(allowed) : std::nullopt,
      dropout, is_causal, scale, /*enable_gqa=*/group > 1));
}

}  // namespace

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

void LayerCache::select(const Tensor& places, bool with_encoded) {
  const auto select_in = [&](KeysAndValues& both) {
    for (Tensor* rows : {&both.keys, &both.values}) {
      if (rows->defined()) *rows = rows->index_select(0, places.to(rows->device()));
    }
  };
  select_in(room_);
  if (with_encoded) select_in(encoded);
}

void Cache::select(const Tensor& places, bool with_encoded) {
  for (LayerCache& one : layers_) one.select(places, with_encoded);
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
  if (!input.tokens.lengths.empty()) {
    std::vector<Tensor> parts;
    parts.reserve(input.tokens.lengths.size());
    for (const std::int64_t length : input.tokens.lengths) parts.push_back(torch::arange(length));
    return torch::cat(parts).unsqueeze(0).to(ids.device(), /*non_blocking=*/true);
  }
  const std::int64_t past = cached_length(input);
  return torch::arange(past, past + ids.size(1), ids.options()).unsqueeze(0);
}

Tensor split_heads(const Tensor& x, std::int64_t heads) {
  return x.unflatten(2, {heads, -1}).transpose(1, 2);
}

Tensor join_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }

CausalMask::CausalMask(const DecoderInput& input, std::optional<std::int64_t> window)
    : lengths_(input.tokens.lengths) {
  const Tokens& tokens = input.tokens;
  const c10::Device device = tokens.ids.device();
  if (lengths_.empty()) {
    allowed_ = {
        allowed_keys(tokens.ids.size(1), cached_length(input), tokens.mask, window, device)};
  } else if (tokens.mask.defined() || input.cache != nullptr) {
    throw std::invalid_argument("texts that are packed into a row take no mask and no cache");
  }
  for (const std::int64_t length : lengths_) {
    allowed_.push_back(allowed_keys(length, 0, {}, window, device));
  }
}

Tensor CausalMask::attend(const Tensor& queries, const KeysAndValues& seen, double scale,
                          double dropout) const {
  if (allowed_.size() == 1) return attend_under(allowed_.front(), queries, seen, scale, dropout);
  std::vector<Tensor> texts = queries.split_with_sizes(lengths_, 2);
  const std::vector<Tensor> keys = seen.keys.split_with_sizes(lengths_, 2);
  const std::vector<Tensor> values = seen.values.split_with_sizes(lengths_, 2);
  for (std::size_t i = 0; i < texts.size(); ++i) {
    texts[i] = attend_under(allowed_[i], texts[i], {keys[i], values[i]}, scale, dropout);
  }
  return torch::cat(texts, 1);
}

}  // namespace muster::models
