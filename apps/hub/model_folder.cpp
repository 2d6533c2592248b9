#include "apps/hub/model_folder.h"

#include <fmt/format.h>
#include <muster/empty_init.h>
#include <muster/tensor_file.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include "apps/models/gpt2.h"
#include "apps/models/llama.h"
#include "apps/models/resnet.h"
#include "apps/models/t5.h"
#include "core/text.h"
#include "core/weights/file.h"
#include "settings/json_limits.h"

namespace muster::hub {

namespace fs = std::filesystem;
using nlohmann::json;
using Names = std::vector<std::string>;
using ModulePointer = std::shared_ptr<torch::nn::Module>;

/// A kind of model, and how its published checkpoints differ from it.
struct ModelFolder::Family {
  std::string model_type;
  std::string title;
  ModulePointer (*make)(const json& config, const Names& stored);
  bool needs_stored_names = false;
  /// A model saved without its head lacks this before its names.
  std::string prefix;
  /// What old versions of Transformers saved, and none reads.
  Names leftovers;
  Names optional;
  Names dropout_keys;
  /// The defaults of its config.
  json special_tokens = json::object();

  static const Family& of(const json& config);
};

const ModelFolder::Family& ModelFolder::Family::of(const json& config) {
  static const std::vector<Family> families = {
      {.model_type = "gpt2",
       .title = "GPT-2",
       .make = [](const json& settings, const Names& /*stored*/) -> ModulePointer {
         return models::Gpt2(models::Gpt2Config::from_json(settings)).ptr();
       },
       .prefix = "transformer.",
       .leftovers = {"*.attn.bias", "*.attn.masked_bias"},
       .dropout_keys = {"attn_pdrop", "embd_pdrop", "resid_pdrop"},
       .special_tokens = {{"eos_token_id", 50256}}},
      {.model_type = "llama",
       .title = "Llama",
       .make = [](const json& settings, const Names& /*stored*/) -> ModulePointer {
         return models::make_llama(settings);
       },
       .prefix = "model.",
       .leftovers = {"*.rotary_emb.inv_freq"},
       .dropout_keys = {"attention_dropout"},
       .special_tokens = {{"eos_token_id", 2}}},
      {.model_type = "t5",
       .title = "T5",
       .make = [](const json& settings, const Names& stored) -> ModulePointer {
         return models::make_t5(settings, stored);
       },
       .needs_stored_names = true,
       .leftovers = {"*.EncDecAttention.relative_attention_bias.weight"},
       .dropout_keys = {"dropout_rate"},
       .special_tokens = {{"eos_token_id", 1}, {"pad_token_id", 0}}},
      {.model_type = "resnet",
       .title = "ResNet",
       .make = [](const json& settings, const Names& /*stored*/) -> ModulePointer {
         return models::make_resnet(settings);
       },
       .optional = {"*.num_batches_tracked"}}};
  const models::ConfigReader read(config);
  std::string type;
  read.text("model_type", type);
  const auto family = std::ranges::find(families, type, &Family::model_type);
  if (family == families.end()) read.refuse("model_type", "gpt2, llama, t5 or resnet");
  read.require("quantization_config", nullptr);
  read.require("pruned_heads", nullptr);
  read.require("is_causal", true);
  return *family;
}

namespace {

constexpr const char* kConfigName = "config.json";
constexpr const char* kGenerationConfigName = "generation_config.json";

/// Room for a classifier with 100,000 labels, which it lists twice.
constexpr std::uint64_t kLargestConfigBytes = std::uint64_t{16} << 20;
constexpr std::uint64_t kLargestTokenizerBytes = std::uint64_t{1} << 30;

json parse_config(const std::string& text) {
  if (text.starts_with("version https://git-lfs")) {
    throw std::invalid_argument("it is a Git LFS pointer; run `git lfs pull` in its repository");
  }
  if (text.find('\0') != std::string::npos) {
    throw std::invalid_argument("it is not UTF-8 text (UTF-16, perhaps); save it as UTF-8");
  }
  if (const auto excess = json_excess(text, {.values = 1'000'000})) {
    throw std::invalid_argument("it " + *excess);
  }
  json config = json::parse(text);
  if (!config.is_object()) throw std::invalid_argument("it must hold one object, in braces");
  return config;
}

/// Puts the file's name before what is wrong with its contents.
template <typename Body>
auto blaming(const fs::path& file, const Body& body) {
  const auto blame = [&](const std::exception& error) {
    return Error(fmt::format("cannot use {}: {}", file.string(), core::plain_message(error)));
  };
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    throw blame(error);
  } catch (const json::exception& error) {
    throw blame(error);
  } catch (const c10::Error& error) {
    throw blame(error);
  }
}

}  // namespace

ModelFolder::ModelFolder(fs::path path) : path_(std::move(path)) {
  const fs::path file = path_ / kConfigName;
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) {
    throw Error(fmt::format("there is no {}; --model takes a folder on this machine that holds one",
                            file.string()));
  }
  config_text_ = core::read_whole_file(file, kLargestConfigBytes);
  family_ = blaming(file, [&] { return &Family::of(parse_config(config_text_)); });
}

const std::string& ModelFolder::title() const { return family_->title; }

bool ModelFolder::has_weights() const {
  static const std::set<fs::path> extensions = {
      ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".partial", ".incomplete"};
  return std::ranges::any_of(fs::directory_iterator(path_), [](const fs::directory_entry& entry) {
    return extensions.contains(entry.path().extension()) ||
           entry.path().string().ends_with(".index.json");
  });
}

ModulePointer ModelFolder::make_model(PartialState& job, const BuildOptions& options) const {
  Names stored;
  if (family_->needs_stored_names) {
    // The other ranks may not have the weights.
    job.main_process_first([&] {
      if (job.is_main_process() && has_weights()) stored = list_tensors(path_);
    });
    stored = job.broadcast(stored);
  }
  json config = parse_config(config_text_);
  if (options.dropout) {
    for (const std::string& key : family_->dropout_keys) config[key] = *options.dropout;
  }
  return blaming(path_ / kConfigName, [&] {
    return init_empty_weights([&] {
      ModulePointer model = family_->make(config, stored);
      // `Module::to` would turn BatchNorm's counter into a real number too.
      for (const auto& tensors : {model->parameters(), model->buffers()}) {
        for (const at::Tensor& tensor : tensors) {
          if (tensor.scalar_type() == at::kFloat && options.dtype != at::kFloat) {
            tensor.set_data(tensor.to(options.dtype));
          }
        }
      }
      return model;
    });
  });
}

PrepareOptions ModelFolder::weight_options(LoadMode mode) const {
  return {.weights = path_,
          .load_mode = mode,
          .rename =
              [prefix = family_->prefix](const std::string& name) {
                return name.starts_with(prefix) || name.starts_with("lm_head.") ? name
                                                                                : prefix + name;
              },
          .ignore = family_->leftovers,
          .allow_missing = family_->optional};
}

models::GenerationConfig ModelFolder::generation_config(const models::TextTraits& traits) const {
  const bool has_its_own = fs::exists(path_ / kGenerationConfigName);
  const fs::path file = path_ / (has_its_own ? kGenerationConfigName : kConfigName);
  return blaming(file, [&] {
    json config = has_its_own ? json::object() : family_->special_tokens;
    config.update(parse_config(core::read_whole_file(file, kLargestConfigBytes)));
    return models::GenerationConfig::from_json(config, traits);
  });
}

void ModelFolder::copy_to(const fs::path& output, const std::string& class_name) const {
  json config = parse_config(config_text_);
  config["architectures"] = json::array({class_name});
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = "float32";
  }
  core::write_whole_file(output / kConfigName, config.dump(2) + "\n");
  for (const char* name :
       {kGenerationConfigName, "tokenizer.json", "tokenizer_config.json", "vocab.json",
        "merges.txt", "special_tokens_map.json", "added_tokens.json", "tokenizer.model",
        "spiece.model", "chat_template.jinja"}) {
    if (!fs::is_regular_file(path_ / name)) continue;
    core::write_whole_file(output / name,
                           core::read_whole_file(path_ / name, kLargestTokenizerBytes));
  }
}

}  // namespace muster::hub
