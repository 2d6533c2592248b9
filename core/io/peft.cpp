#include "core/io/peft.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/fail.h"
#include "base/file.h"
#include "base/json_limits.h"
#include "base/text.h"
#include "core/text.h"

namespace muster::core {
namespace {

constexpr const char* kPeftConfigName = "adapter_config.json";
constexpr std::string_view kPeftPrefix = "base_model.model.";
/// The patterns of a config are tried on them, by a matcher that recurses.
constexpr std::size_t kLongestPeftName = 500;

nlohmann::ordered_json read_peft_config(const std::filesystem::path& file) {
  const std::string text = read_text_file(file, "an adapter's config", 4096);
  if (const auto excess = json_excess(text, {.values = 100'000})) fail("its config {}", *excess);
  auto config = nlohmann::ordered_json::parse(text);
  if (config.value("peft_type", "LORA") != "LORA") {
    fail("its peft_type is {}, and only LORA is implemented", config.at("peft_type").dump());
  }
  const auto refuse = [&](const std::string& key) {
    fail(
        "its config has \"{}\": {:.100}, which is not implemented; merge it into its model with "
        "PEFT's merge_and_unload()",
        key, config.at(key).dump());
  };
  for (const auto& entry : config.items()) {
    // PEFT's variants are switched on by keys like these.
    const bool is_variant =
        matches_any(
            {"use_*", "*_config", "lora_bias", "modules_to_save", "layer_replication",
             "target_parameters", "trainable_token_indices", "alora_*", "ensure_weight_tying"},
            entry.key()) &&
        !matches_any({"use_rslora", "eva_config", "megatron_config", "runtime_config"},
                     entry.key());
    if (is_variant && !entry.value().empty() && entry.value() != false) refuse(entry.key());
  }
  if (config.value("bias", "none") != "none") refuse("bias");
  // The others change the base model's weights as they start.
  const nlohmann::ordered_json start = config.value("init_lora_weights", nlohmann::ordered_json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    refuse("init_lora_weights");
  }
  return config;
}

double alpha_of(const nlohmann::ordered_json& config, const std::string& path, std::int64_t rank) {
  double alpha = config.value("lora_alpha", 8.0);
  const nlohmann::ordered_json patterns = config.value("alpha_pattern", nlohmann::ordered_json());
  for (const auto& entry : patterns.items()) {
    if (entry.key().size() > kLongestPeftName) fail("a key of its alpha_pattern is too long");
    if (!std::regex_match(path, std::regex("(.*\\.)?(" + entry.key() + ")"))) continue;
    alpha = entry.value().get<double>();
    break;
  }
  return config.value("use_rslora", nlohmann::ordered_json()) == true ? alpha * std::sqrt(rank)
                                                                      : alpha;
}

std::map<std::string, PeftLayer> read_peft_layers(const std::filesystem::path& folder) {
  const bool is_pickled =
      !exists(folder / "adapter_model.safetensors") && exists(folder / "adapter_model.bin");
  const std::regex form(R"(base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.(weight|bias))");
  std::map<std::string, PeftLayer> layers;
  for (const auto& [name, tensor] :
       load_tensors(folder / (is_pickled ? "adapter_model.bin" : "adapter_model.safetensors"))) {
    std::smatch parts;
    if (name.size() > kLongestPeftName || !std::regex_match(name, parts, form)) {
      fail(
          "it has '{:.200}', which is no adapter of a linear layer; merge it into its model with "
          "PEFT's merge_and_unload()",
          name);
    }
    // PEFT stores a copy of an adapted head, which it has kept frozen.
    if (parts[2] == "base_layer") continue;
    (parts[2] == kLoraDown ? layers[parts[1]].down : layers[parts[1]].up) = tensor;
  }
  if (layers.empty()) fail("it has no tensors");
  for (const auto& [path, layer] : layers) {
    const auto is_matrix = [](const at::Tensor& tensor) {
      return tensor.defined() && tensor.dim() == 2 && tensor.numel() > 0 &&
             tensor.is_floating_point();
    };
    if (!is_matrix(layer.down) || !is_matrix(layer.up) || layer.down.size(0) != layer.up.size(1)) {
      fail("'{}' needs a lora_A of [rank, inputs] and a lora_B of [outputs, rank]", path);
    }
  }
  return layers;
}

}  // namespace

PeftAdapter read_peft(const std::filesystem::path& folder) try {
  if (std::error_code absent; !std::filesystem::exists(folder / kPeftConfigName, absent)) {
    fail("it has no {}; name a folder that PEFT or Muster has saved an adapter in",
         kPeftConfigName);
  }
  const auto config = read_peft_config(folder / kPeftConfigName);
  const auto text_of = [&](const char* key) {
    return config.contains(key) && config.at(key).is_string() ? config.at(key).get<std::string>()
                                                              : "";
  };
  PeftAdapter adapter{{.dropout = config.value("lora_dropout", 0.0),
                       .base_model = text_of("base_model_name_or_path"),
                       .task_type = text_of("task_type")},
                      read_peft_layers(folder)};
  if (!text_of("revision").empty()) adapter.options.base_model += "@" + text_of("revision");
  for (auto& [path, layer] : adapter.layers) {
    layer.alpha = alpha_of(config, path, layer.down.size(0));
  }
  return adapter;
} catch (const std::exception& error) {
  fail("cannot load the adapter {}: {}", folder.string(), plain_message(error));
}

nlohmann::json peft_config(const PeftAdapter& adapter) {
  using nlohmann::json;
  const auto or_null = [](const std::string& text) { return text.empty() ? json() : json(text); };
  const auto number = [](double alpha) {
    return alpha == std::floor(alpha) ? json(static_cast<std::int64_t>(alpha)) : json(alpha);
  };
  const PeftLayer& first = adapter.layers.begin()->second;
  // PEFT has a key of its own for what follows the @ in a name on the hub.
  const std::string& base = adapter.options.base_model;
  std::error_code absent;
  const std::size_t at_sign =
      std::filesystem::exists(base, absent) ? std::string::npos : base.find('@');
  json config = {
      {"peft_type", "LORA"},
      {"task_type", or_null(adapter.options.task_type)},
      {"base_model_name_or_path", or_null(base.substr(0, at_sign))},
      {"revision", or_null(at_sign == std::string::npos ? "" : base.substr(at_sign + 1))},
      {"r", first.down.size(0)},
      {"lora_alpha", number(first.alpha)},
      {"lora_dropout", adapter.options.dropout},
      {"bias", "none"},
      {"fan_in_fan_out", first.is_transposed},
      {"inference_mode", true},
      {"rank_pattern", json::object()},
      {"alpha_pattern", json::object()}};
  for (const auto& [path, layer] : adapter.layers) {
    config["target_modules"].push_back(path);
    if (layer.down.size(0) != first.down.size(0)) {
      config["rank_pattern"]["^" + path] = layer.down.size(0);
    }
    if (layer.alpha != first.alpha) config["alpha_pattern"]["^" + path] = number(layer.alpha);
  }
  return config;
}

void require_room_for_adapter(const std::filesystem::path& folder) {
  if (std::error_code absent; !std::filesystem::exists(folder / "config.json", absent)) return;
  fail("{} holds a whole model, which would then load with the adapter; name another folder",
       folder.string());
}

void write_peft(const std::filesystem::path& folder, const nlohmann::json& config,
                const TensorMap& parameters) {
  require_room_for_adapter(folder);
  TensorMap renamed;
  for (const auto& [name, tensor] : parameters) {
    renamed[fmt::format("{}{}.weight", kPeftPrefix, name)] = tensor;
  }
  make_folders(folder);
  save_tensors(renamed, folder / "adapter_model.safetensors");
  write_whole_file(folder / kPeftConfigName,
                   config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

}  // namespace muster::core
