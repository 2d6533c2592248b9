#pragma once

#include <torch/types.h>

#include <deque>

#include <muster/models/language_model.h>

namespace muster::models {

/// Each is [rows, heads, length, width].
struct KeysAndValues {
  torch::Tensor keys;
  torch::Tensor values;
};

/// The keys and values that one layer of a decoder has computed so far.
class LayerCache {
 public:
  /// Adds those of new tokens, and returns all.
  KeysAndValues extend(const KeysAndValues& fresh);

  /// Goes on with the rows at those places, which may repeat.
  void select(const torch::Tensor& places, bool with_encoded);

  /// Of the encoder's states, which do not change. Undefined at first.
  KeysAndValues encoded;

 private:
  /// With room for more than `length_`.
  KeysAndValues room_;
  std::int64_t length_ = 0;
};

/// Spares generation from computing the earlier tokens again.
class Cache {
 public:
  /// Before the pass that is under way. A stage of a pipeline fills only its own layers.
  std::int64_t length() const { return length_; }
  /// After a pass over so many tokens.
  void advance(std::int64_t tokens) { length_ += tokens; }
  LayerCache& layer(std::size_t index);
  void select(const torch::Tensor& places, bool with_encoded);

 private:
  std::deque<LayerCache> layers_;
  std::int64_t length_ = 0;
};

/// Null if the input has no cache.
LayerCache* layer_cache(const DecoderInput& input, std::size_t layer);
std::int64_t cached_length(const DecoderInput& input);
/// [rows or 1, length].
torch::Tensor positions_of(const DecoderInput& input);

/// [rows, length, heads * width] to [rows, heads, length, width], and back.
torch::Tensor split_heads(const torch::Tensor& x, std::int64_t heads);
torch::Tensor join_heads(const torch::Tensor& x);

/// Which tokens each new token may see: those of its text, up to itself, that are not padding.
class CausalMask {
 public:
  /// With a `window`, only so many of the latest.
  explicit CausalMask(const DecoderInput& input, std::optional<std::int64_t> window = {});

  /// Attention under this mask, with the heads joined. Heads of keys may each serve a group.
  torch::Tensor attend(const torch::Tensor& queries, const KeysAndValues& seen, double scale,
                       double dropout) const;

 private:
  /// Of the texts that are packed into the row, if any are.
  std::vector<std::int64_t> lengths_;
  /// One for each of those, or else for the batch. Undefined where the kernel needs none, which is
  /// faster.
  std::vector<torch::Tensor> allowed_;
};

}  // namespace muster::models
