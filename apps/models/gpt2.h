#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <functional>
#include <memory>

#include "apps/models/gpt2_config.h"

// GPT-2 as a plain LibTorch model, which knows nothing of Muster. Its parameters have the names and
// shapes of Transformers' `GPT2LMHeadModel`.
namespace muster::models {

/// Calls a block, as `block(x)` would.
using Block = std::function<torch::Tensor(const torch::Tensor& x)>;
using BlockCaller = std::function<torch::Tensor(const Block& block, const torch::Tensor& x)>;

class Gpt2Impl : public torch::nn::Module {
 public:
  explicit Gpt2Impl(const Gpt2Config& config);

  /// Token ids [rows, length] to logits [rows, length, vocabulary].
  torch::Tensor forward(const torch::Tensor& ids);
  /// For activation checkpointing.
  void call_blocks_through(BlockCaller caller) { call_block_ = std::move(caller); }

 private:
  class GPT2Model;

  std::shared_ptr<GPT2Model> transformer_;
  torch::Tensor head_;
  BlockCaller call_block_ = [](const Block& block, const torch::Tensor& x) { return block(x); };
};
TORCH_MODULE(Gpt2);

/// A label that does not count, as in Transformers.
inline constexpr std::int64_t kIgnoredLabel = -100;

/// The loss of predicting each label from the positions before it, summed over the batch.
torch::Tensor next_token_loss_sum(const torch::Tensor& logits, const torch::Tensor& labels);
/// How many terms that sum has.
torch::Tensor count_labels(const torch::Tensor& labels);

}  // namespace muster::models
