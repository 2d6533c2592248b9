#include "apps/models/gpt2_config.h"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace muster::models {
namespace {

using nlohmann::json;

/// Reads keys that may be absent or null, in which case the field keeps its default.
class Reader {
 public:
  explicit Reader(const json& config) : config_(config) {}

  void size(const char* key, std::int64_t& field) const {
    constexpr double kLargest = 1U << 30;
    const json* value = find(key);
    if (value == nullptr) return;
    const double number = value->is_number() ? value->get<double>() : 0;
    if (number < 1 || number > kLargest || number != std::floor(number)) {
      refuse(key, "a whole number from 1 to 2^30, without quotes");
    }
    field = static_cast<std::int64_t>(number);
  }

  void fraction(const char* key, double& field) const {
    const json* value = find(key);
    if (value == nullptr) return;
    field = value->is_number() ? value->get<double>() : -1;
    if (field < 0 || field > 1) refuse(key, "a number from 0 to 1, without quotes");
  }

  void flag(const char* key, bool& field) const {
    const json* value = find(key);
    if (value == nullptr) return;
    if (!value->is_boolean()) refuse(key, "true or false, without quotes");
    field = value->get<bool>();
  }

  const json* find(const char* key) const {
    const auto found = config_.find(key);
    return found == config_.end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void refuse(const char* key, std::string_view expected) const {
    const json* value = find(key);
    std::string shown = "missing";
    if (value != nullptr) shown = value->is_primitive() ? value->dump() : value->type_name();
    throw std::invalid_argument(fmt::format("\"{}\" is {}, but must be {}", key, shown, expected));
  }

 private:
  const json& config_;
};

Activation read_activation(const Reader& read) {
  static const std::map<json, Activation> known = {{"gelu_new", Activation::kGeluTanh},
                                                   {"gelu_fast", Activation::kGeluTanh},
                                                   {"gelu_pytorch_tanh", Activation::kGeluTanh},
                                                   {"gelu", Activation::kGelu},
                                                   {"relu", Activation::kRelu},
                                                   {"silu", Activation::kSilu},
                                                   {"swish", Activation::kSilu}};
  const json* name = read.find("activation_function");
  if (name == nullptr) return Activation::kGeluTanh;
  if (!known.contains(*name)) read.refuse("activation_function", "gelu_new, gelu, relu or silu");
  return known.at(*name);
}

}  // namespace

Gpt2Config Gpt2Config::from_json(const json& json) {
  const Reader read(json);
  if (const auto* type = read.find("model_type"); type == nullptr || *type != "gpt2") {
    read.refuse("model_type", "\"gpt2\", the one model that this program has");
  }
  Gpt2Config config;
  // Transformers takes each of these under two names, and the second wins.
  for (const char* key : {"n_positions", "max_position_embeddings"}) {
    read.size(key, config.n_positions);
  }
  for (const char* key : {"n_embd", "hidden_size"}) read.size(key, config.n_embd);
  for (const char* key : {"n_layer", "num_hidden_layers"}) read.size(key, config.n_layer);
  for (const char* key : {"n_head", "num_attention_heads"}) read.size(key, config.n_head);
  read.size("vocab_size", config.vocab_size);
  read.size("n_inner", config.n_inner);
  config.activation = read_activation(read);
  read.fraction("resid_pdrop", config.resid_pdrop);
  read.fraction("embd_pdrop", config.embd_pdrop);
  read.fraction("attn_pdrop", config.attn_pdrop);
  read.fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  read.fraction("initializer_range", config.initializer_range);
  read.flag("scale_attn_weights", config.scale_attn_weights);
  read.flag("scale_attn_by_inverse_layer_idx", config.scale_attn_by_inverse_layer_idx);
  read.flag("tie_word_embeddings", config.tie_word_embeddings);

  bool has_cross_attention = false;
  read.flag("add_cross_attention", has_cross_attention);
  if (has_cross_attention) read.refuse("add_cross_attention", "false");
  if (config.n_embd % config.n_head != 0) {
    throw std::invalid_argument(fmt::format(
        R"("n_embd" is {}, but must be a multiple of "n_head", {})", config.n_embd, config.n_head));
  }
  return config;
}

}  // namespace muster::models
