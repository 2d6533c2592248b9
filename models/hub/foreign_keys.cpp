#include "models/hub/foreign_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "models/config_reader.h"

namespace muster::hub {
namespace {

/// Those that the models here read, or check, by themselves.
bool is_own_key(const std::string& key) {
  static const std::set<std::string> keys = {"layer_norm_epsilon",
                                             "partial_rotary_factor",
                                             "rms_norm_eps",
                                             "rope_parameters",
                                             "rope_scaling",
                                             "rope_theta",
                                             "scale_attn_by_inverse_layer_idx",
                                             "scale_attn_weights",
                                             "scale_decoder_outputs"};
  return keys.contains(key);
}

/// A key that no model here knows, and whose name speaks of arithmetic, must do nothing.
void refuse_by_name(const nlohmann::json& config, const models::ConfigReader& read) {
  const std::regex arithmetic("multiplier|(^|_)(scal|rope|rotary|mup_)|softcap|norm");
  const std::regex on_by_default("use_(rope|rotary.*)");
  for (const auto& entry : config.items()) {
    const std::string& key = entry.key();
    const std::string start = key.substr(0, 200);
    if (is_own_key(key) || !std::regex_search(start, arithmetic)) continue;
    if (entry.value().is_boolean()) {
      read.require(key.c_str(), std::regex_match(start, on_by_default));
    } else {
      read.require(key.c_str(), 1);
    }
  }
}

/// Of Granite, MiniCPM, Gemma, OLMo, StableLM, SmolLM3, Llama 4 and others. For these, not even 1
/// does nothing, or their names do not tell.
void refuse_foreign_keys(const models::ConfigReader& read) {
  for (const char* key :
       {"attention_multiplier", "query_pre_attn_scalar", "scale_depth", "dim_model_base",
        "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size",
        "no_rope_layer_interval", "hidden_activation"}) {
    read.require(key, nullptr);
  }
  for (const char* key : {"alibi", "use_parallel_residual", "use_bidirectional_attention"}) {
    read.require(key, false);
  }
  read.require("num_kv_shared_layers", 0);
  read.require("is_causal", true);
  const nlohmann::json* kinds = read.find("layer_types");
  if (kinds == nullptr) return;
  for (const nlohmann::json& kind : *kinds) {
    if (kind != "full_attention" && kind != "sliding_attention") {
      read.refuse("layer_types", "a list of full_attention");
    }
  }
}

}  // namespace

void refuse_foreign_arithmetic(const nlohmann::json& config,
                               const std::vector<std::string>& class_stems) {
  const models::ConfigReader read(config);
  refuse_foreign_keys(read);
  refuse_by_name(config, read);
  if (config.at("model_type") == "gpt2" || config.at("model_type") == "t5") {
    read.require("sliding_window", nullptr);
  }
  const nlohmann::json* classes = read.find("architectures");
  if (classes == nullptr) return;
  for (const nlohmann::json& entry : *classes) {
    const std::string name = entry.dump().substr(0, 200);
    const auto is_in_name = [&](const std::string& stem) {
      return std::regex_search(name, std::regex(stem, std::regex::icase));
    };
    if (std::ranges::any_of(class_stems, is_in_name)) continue;
    throw std::invalid_argument(
        fmt::format(R"("architectures" has {}, but "model_type" is {}; if the two compute alike, )"
                    R"(leave "architectures" out)",
                    name, config.at("model_type").dump()));
  }
}

}  // namespace muster::hub
