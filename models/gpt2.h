#pragma once

#include <torch/nn/pimpl.h>

#include <memory>

#include <muster/models/language_model.h>
#include "models/gpt2_config.h"

// GPT-2 as a plain LibTorch model, which knows nothing of Muster. Its parameters have the names and
// shapes of Transformers' `GPT2LMHeadModel`.
namespace muster::models {

class Head;

class Gpt2Impl : public LanguageModel {
 public:
  explicit Gpt2Impl(const Gpt2Config& config);

  /// Token ids [rows, length] to logits [rows, length, vocabulary].
  torch::Tensor forward(const torch::Tensor& ids) { return logits({.ids = ids}); }

  torch::Tensor decode(const DecoderInput& input) override;
  HeadOperands head_operands(const torch::Tensor& states) override;
  std::vector<ModelLayer> layers() override;

 private:
  class GPT2Model;

  std::shared_ptr<GPT2Model> transformer_;
  std::shared_ptr<Head> lm_head_;
};
TORCH_MODULE(Gpt2);

}  // namespace muster::models
