#pragma once

#include <torch/torch.h>

#include <map>
#include <nlohmann/json.hpp>

#include "models/gpt2.h"
#include "models/llama.h"
#include "models/t5.h"

// What the oracle and the tests that compare with it have in common. It is plain LibTorch.
namespace muster::test {

inline constexpr std::int64_t kSteps = 6;
/// Divides among 1, 2, 3 and 4 ranks.
inline constexpr std::int64_t kGlobalBatch = 12;
inline constexpr std::int64_t kVocabulary = 101;
inline constexpr double kLearningRate = 1e-4;
/// Low enough that every step is clipped.
inline constexpr double kMaxNorm = 0.1;
inline constexpr double kParityTolerance = 1e-5;

inline constexpr const char* kGpt2Json =
    R"({"model_type": "gpt2", "vocab_size": 101, "n_positions": 19,
  "n_embd": 57, "n_layer": 3, "n_head": 3, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})";
inline constexpr models::Gpt2Config kGpt2Config{.vocab_size = kVocabulary,
                                                .n_positions = 19,
                                                .n_embd = 57,
                                                .n_layer = 3,
                                                .n_head = 3,
                                                .resid_pdrop = 0,
                                                .embd_pdrop = 0,
                                                .attn_pdrop = 0};

/// Stock layers of many kinds, with sizes that divide badly.
struct StockImpl : torch::nn::Module {
  static constexpr std::int64_t kWidth = 58;

  torch::nn::Embedding embedding =
      register_module("embedding", torch::nn::Embedding(kVocabulary, kWidth));
  torch::nn::Sequential convolution = register_module(
      "convolution", torch::nn::Sequential(
                         torch::nn::Conv1d(torch::nn::Conv1dOptions(kWidth, kWidth, 3).padding(1)),
                         torch::nn::GroupNorm(2, kWidth), torch::nn::PReLU()));
  torch::nn::TransformerEncoder encoder = register_module(
      "encoder",
      torch::nn::TransformerEncoder(
          torch::nn::TransformerEncoderLayer(torch::nn::TransformerEncoderLayerOptions(kWidth, 2)
                                                 .dim_feedforward(171)
                                                 .dropout(0)
                                                 .activation(torch::kGELU)),
          3));
  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM(kWidth, 31));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(31, kVocabulary));

  torch::Tensor forward(const torch::Tensor& ids) {
    const torch::Tensor steps_first =
        convolution->forward(embedding(ids).transpose(1, 2)).permute({2, 0, 1});
    return head(std::get<0>(lstm(encoder(steps_first)))).transpose(0, 1);
  }
};

/// Nine heads in three groups, as SmolLM2 has, and a tied head.
struct LlamaImpl : torch::nn::Module {
  static constexpr std::int64_t kHeadWidth = 8;
  static constexpr std::size_t kLayers = 2;

  std::shared_ptr<models::LanguageModel> model = register_module(
      "lm", models::make_llama(nlohmann::json::parse(R"({"vocab_size": 101, "hidden_size": 72,
          "intermediate_size": 157, "num_hidden_layers": 2, "num_attention_heads": 9,
          "num_key_value_heads": 3, "tie_word_embeddings": true, "pad_token_id": 7})")));

  torch::Tensor forward(const torch::Tensor& ids) { return model->logits({ids}); }
};

struct T5Impl : torch::nn::Module {
  std::shared_ptr<models::LanguageModel> model = register_module(
      "lm", models::make_t5(nlohmann::json::parse(R"({"vocab_size": 101, "d_model": 34, "d_kv": 8,
          "d_ff": 77, "num_layers": 2, "num_heads": 5, "dropout_rate": 0,
          "feed_forward_proj": "gated-gelu"})"),
                            models::StoredHead::kNone));

  torch::Tensor forward(const torch::Tensor& ids) {
    return model->logits({ids.slice(1, 2)}, {ids});
  }
};

/// Its name is the model's, an underscore, and the optimizer's.
struct Experiment {
  std::string name;

  static std::vector<std::string> names() {
    return {"gpt2_adamw",  "gpt2_sgd",  "stock_adamw", "stock_sgd",
            "llama_adamw", "llama_sgd", "t5_adamw",    "t5_sgd"};
  }

  torch::nn::AnyModule make_model() const {
    if (name.starts_with("llama")) return torch::nn::AnyModule(std::make_shared<LlamaImpl>());
    if (name.starts_with("t5")) return torch::nn::AnyModule(std::make_shared<T5Impl>());
    return name.starts_with("gpt2") ? torch::nn::AnyModule(models::Gpt2(kGpt2Config))
                                    : torch::nn::AnyModule(std::make_shared<StockImpl>());
  }

  /// Adam would hide a gradient of the wrong scale, so there is an unclipped SGD too.
  bool is_clipped() const { return name.ends_with("adamw"); }
  std::unique_ptr<torch::optim::Optimizer> make_optimizer(
      const std::vector<torch::Tensor>& parameters) const {
    if (is_clipped()) return std::make_unique<torch::optim::AdamW>(parameters, kLearningRate);
    return std::make_unique<torch::optim::SGD>(
        parameters, torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
  }

  static torch::Tensor loss(torch::nn::AnyModule& model, const torch::Tensor& ids) {
    return torch::nn::functional::cross_entropy(model.forward(ids).slice(1, 0, -1).flatten(0, 1),
                                                ids.slice(1, 1).flatten());
  }
};

/// One experiment as the oracle ran it.
struct Record {
  using Tensors = std::map<std::string, torch::Tensor>;

  /// `ids`, `losses` and `norms`.
  Tensors run;
  Tensors before;
  Tensors after;

  void save(const std::string& name) const {
    torch::serialize::OutputArchive archive;
    for (const auto& [key, member] : parts()) {
      c10::Dict<std::string, torch::Tensor> tensors;
      for (const auto& [tensor_name, tensor] : this->*member) tensors.insert(tensor_name, tensor);
      archive.write(key, tensors);
    }
    archive.save_to(name + ".pt");
  }

  static Record load(const std::string& name) {
    torch::serialize::InputArchive archive;
    archive.load_from(name + ".pt");
    Record record;
    for (const auto& [key, member] : parts()) {
      c10::IValue tensors;
      archive.read(key, tensors);
      for (const auto& item : tensors.toGenericDict()) {
        (record.*member)[item.key().toStringRef()] = item.value().toTensor();
      }
    }
    return record;
  }

 private:
  static std::map<std::string, Tensors Record::*> parts() {
    return {{"run", &Record::run}, {"before", &Record::before}, {"after", &Record::after}};
  }
};

}  // namespace muster::test
