#include "apps/hub/foreign_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "apps/models/config_reader.h"

namespace muster::hub {
namespace {

/// Of Granite, MiniCPM, Gemma, Cohere, OLMo, StableLM, SmolLM3, Llama 4 and others.
void refuse_foreign_keys(const models::ConfigReader& read) {
  for (const char* key : {"embedding_multiplier", "residual_multiplier", "logits_scaling",
                          "logit_scale", "lm_head_multiplier", "scale_emb", "rotary_pct",
                          "mup_embeddings_scale", "mup_output_alpha", "mup_width_scale"}) {
    read.require(key, 1);
  }
  for (const char* key :
       {"attention_multiplier", "query_pre_attn_scalar", "scale_depth", "dim_model_base",
        "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size",
        "no_rope_layers", "no_rope_layer_interval", "hidden_activation", "rotary_dim"}) {
    read.require(key, nullptr);
  }
  for (const char* key : {"alibi", "rope_interleaved", "rope_interleave", "rope_traditional",
                          "use_qk_norm", "qk_layernorm", "use_parallel_residual", "scale_embedding",
                          "use_bidirectional_attention", "mup_scale_qk_dot_by_d"}) {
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
  if (config.at("model_type") != "llama") read.require("sliding_window", nullptr);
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
