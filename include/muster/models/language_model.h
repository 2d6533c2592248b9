#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace muster::models {

class Cache;

/// Calls a block, as `block(inputs)` would.
using Block = std::function<torch::Tensor(const std::vector<torch::Tensor>& inputs)>;
using BlockCaller =
    std::function<torch::Tensor(const Block& block, const std::vector<torch::Tensor>& inputs)>;

/// Tensors of [rows, length]. A mask is false for padding, and undefined if there is none.
struct Tokens {
  torch::Tensor ids;
  torch::Tensor mask{};
  /// For a model with no encoder: one row without a mask may hold texts of these lengths, one after
  /// the other. None of them sees another.
  std::vector<std::int64_t> lengths{};
};

/// What an encoder made of some tokens, with their mask.
struct Encoded {
  torch::Tensor states;
  torch::Tensor mask;
};

struct DecoderInput {
  /// The ids that are not in the cache yet. The mask covers those that are, too.
  Tokens tokens;
  /// Undefined: they count up from the number of tokens in the cache.
  torch::Tensor positions;
  Encoded encoded;
  /// Null: nothing is kept.
  Cache* cache = nullptr;
};

/// The logits are `linear(states, weight)`.
struct HeadOperands {
  torch::Tensor states;
  torch::Tensor weight;
};

/// What a checkpoint holds for a model's head, beside the embedding of its tokens.
enum class StoredHead : std::uint8_t { kNone, kCopy, kOwn };

/// What a model's input has to keep to.
struct TextTraits {
  std::int64_t vocab_size = 0;
  /// The longest row that it can compute. Empty: any.
  std::optional<std::int64_t> max_positions;
  /// The key of its config that says so.
  std::string positions_key = "n_positions";
  /// The longest row that it is made for, if it can compute longer ones.
  std::optional<std::int64_t> context_length;
  /// Only for a model with an encoder: what its decoder starts from.
  std::optional<std::int64_t> decoder_start_token;
  /// What such a decoder reads in place of a label that is ignored.
  std::int64_t pad_token = 0;
  /// Of an attention head, which tensor parallelism keeps on one rank.
  std::int64_t head_width = 0;

  bool has_encoder() const { return decoder_start_token.has_value(); }
};

/// A part of a model's forward pass, for a pipeline.
struct ModelLayer {
  using Values = std::map<std::string, torch::Tensor>;

  /// The path of its module.
  std::string name;
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  /// It finds what the layers before it have left, and leaves `states`, or as an encoder's last
  /// `encoded`.
  std::function<void(const DecoderInput& input, Values& values)> run;
  bool is_of_encoder = false;
};

/// What training and generation need of a model.
class LanguageModel : public torch::nn::Module {
 public:
  const TextTraits& traits() const { return traits_; }

  /// Only for a model with an encoder.
  virtual Encoded encode(const Tokens& tokens);
  /// The decoder's last hidden states, [rows, length, width].
  virtual torch::Tensor decode(const DecoderInput& input) = 0;
  /// Both in turn. `target` is for a decoder that follows an encoder.
  torch::Tensor last_states(const Tokens& input, const Tokens& target = {});
  /// What makes logits of hidden states, for a loss that takes the product itself.
  virtual HeadOperands head_operands(const torch::Tensor& states) = 0;
  /// Hidden states to logits.
  virtual torch::Tensor head(const torch::Tensor& states);

  /// `encode` and `decode` in parts. The last has the head among its modules, and does not run it.
  virtual std::vector<ModelLayer> layers() = 0;
  /// The head on the last states, [rows, length, vocabulary].
  torch::Tensor logits(const Tokens& input, const Tokens& target = {});

  /// For activation checkpointing.
  void call_blocks_through(BlockCaller caller) { call_block_ = std::move(caller); }

 protected:
  LanguageModel(std::string class_name, TextTraits traits)
      : Module(std::move(class_name)), traits_(std::move(traits)) {}

  const BlockCaller& block_caller() const { return call_block_; }

 private:
  TextTraits traits_;
  BlockCaller call_block_ = [](const Block& block, const auto& inputs) { return block(inputs); };
};

/// A label that does not count, as in Transformers.
inline constexpr std::int64_t kIgnoredLabel = -100;

/// For a model with no encoder: each label moves to the place before it, which is to predict it.
torch::Tensor next_labels(const torch::Tensor& labels);
/// For a model with an encoder: what its decoder reads in order to predict the labels.
torch::Tensor decoder_ids_for(const torch::Tensor& labels, const TextTraits& traits);

}  // namespace muster::models
