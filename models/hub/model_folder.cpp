#include "models/hub/model_folder.h"

#include <fmt/format.h>
#include <muster/activation_checkpoint.h>
#include <muster/empty_init.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/file.h"
#include "base/json_limits.h"
#include "core/text.h"
#include "models/gpt2.h"
#include "models/hub/foreign_keys.h"
#include "models/hub/model_files.h"
#include "models/llama.h"
#include "models/resnet.h"
#include "models/t5.h"

namespace muster::hub {

namespace fs = std::filesystem;
using nlohmann::json;
using Names = std::vector<std::string>;
using ModulePointer = std::shared_ptr<torch::nn::Module>;

/// A kind of model, and how its published checkpoints differ from it.
struct ModelFolder::Family {
  std::string model_type;
  std::string title;
  /// What the names of the classes that compute like it have in them.
  Names class_stems;
  ModulePointer (*make)(const json& config, models::StoredHead head);
  /// How the name of the tensor ends that its head may be tied to.
  std::string embedding;
  /// A model saved without its head lacks this before its names.
  std::string prefix;
  /// What old versions of Transformers saved, and none reads.
  Names leftovers;
  Names optional;
  Names dropout_keys;
  /// The defaults of its config.
  json special_tokens = json::object();

  static const std::vector<Family>& all();
  static const Family& of(const json& config);
};

const std::vector<ModelFolder::Family>& ModelFolder::Family::all() {
  const auto like_llama = [](const char* type, const char* name, Names stems, const json& end) {
    return Family{.model_type = type,
                  .title = name,
                  .class_stems = std::move(stems),
                  .make = [](const json& settings, models::StoredHead /*head*/) -> ModulePointer {
                    return models::make_llama(settings);
                  },
                  .embedding = "embed_tokens.weight",
                  .prefix = "model.",
                  .leftovers = {"*.rotary_emb.inv_freq"},
                  .dropout_keys = {"attention_dropout"},
                  .special_tokens = {{"eos_token_id", end}}};
  };
  static const std::vector<Family> families = {
      {.model_type = "gpt2",
       .title = "GPT-2",
       .class_stems = {"gpt"},
       .make = [](const json& settings, models::StoredHead /*head*/) -> ModulePointer {
         return models::Gpt2(models::Gpt2Config::from_json(settings)).ptr();
       },
       .embedding = "wte.weight",
       .prefix = "transformer.",
       .leftovers = {"*.attn.bias", "*.attn.masked_bias"},
       .dropout_keys = {"attn_pdrop", "embd_pdrop", "resid_pdrop"},
       .special_tokens = {{"eos_token_id", 50256}}},
      like_llama("llama", "Llama", {"llama(?!4)", "mistral"}, 2),
      like_llama("mistral", "Mistral", {"mistral", "ministral"}, 2),
      like_llama("qwen2", "Qwen2", {"qwen2"}, nullptr),
      like_llama("qwen3", "Qwen3", {"qwen3"}, nullptr),
      {.model_type = "t5",
       .title = "T5",
       .class_stems = {"t5"},
       .make = [](const json& settings, models::StoredHead head) -> ModulePointer {
         return models::make_t5(settings, head);
       },
       .embedding = "shared.weight",
       .leftovers = {"*.EncDecAttention.relative_attention_bias.weight"},
       .dropout_keys = {"dropout_rate"},
       .special_tokens = {{"eos_token_id", 1}, {"pad_token_id", 0}}},
      {.model_type = "resnet",
       .title = "ResNet",
       .class_stems = {"resnet"},
       .make = [](const json& settings, models::StoredHead /*head*/) -> ModulePointer {
         return models::make_resnet(settings);
       },
       .optional = {"*.num_batches_tracked"}}};
  return families;
}

const ModelFolder::Family& ModelFolder::Family::of(const json& config) {
  const std::vector<Family>& families = all();
  const models::ConfigReader read(config);
  std::string type;
  read.text("model_type", type);
  const auto family = std::ranges::find(families, type, &Family::model_type);
  if (family == families.end()) {
    read.refuse("model_type", "gpt2, llama, mistral, qwen2, qwen3, t5 or resnet");
  }
  read.require("quantization_config", nullptr);
  read.require("pruned_heads", nullptr);
  read.require("transformers_weights", nullptr);
  refuse_foreign_arithmetic(config, family->class_stems);
  return *family;
}

namespace {

constexpr const char* kConfigName = "config.json";
constexpr const char* kGenerationConfigName = "generation_config.json";

/// Room for a classifier with 100,000 labels, which it lists twice.
constexpr std::uint64_t kLargestConfigBytes = std::uint64_t{16} << 20;

constexpr const char* kByteLevelKey = "byte_level";
constexpr const char* kTiedKey = "tie_word_embeddings";

bool has_byte_vocabulary(const json& config) { return config.value("vocab_size", json()) == 256; }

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

void write_config(json config, const fs::path& folder, c10::ScalarType dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = core::dtype_text(dtype);
  }
  make_folders(folder);
  write_whole_file(folder / kConfigName, config.dump(2) + "\n");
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

std::optional<std::string> ModelFolder::foreign_type(const fs::path& path) {
  const fs::path file = path / kConfigName;
  if (std::error_code absent; !fs::is_regular_file(file, absent)) return std::nullopt;
  const json type = blaming(file, [&] {
                      return parse_config(read_whole_file(file, kLargestConfigBytes));
                    }).value("model_type", json());
  if (!type.is_string() ||
      std::ranges::count(Family::all(), type.get<std::string>(), &Family::model_type) > 0) {
    return std::nullopt;
  }
  return type.get<std::string>();
}

ModelFolder::ModelFolder(PartialState& job, fs::path path) : path_(std::move(path)) {
  std::error_code absent;
  refuse_adapter(path_);
  const fs::path file = path_ / kConfigName;
  if (!fs::is_regular_file(file, absent)) {
    throw Error(
        fmt::format("there is no {}; --model takes a folder that holds one, or a name on the hub",
                    file.string()));
  }
  config_text_ = read_whole_file(file, kLargestConfigBytes);
  const json stated = blaming(file, [&] { return parse_config(config_text_); });
  family_ = blaming(file, [&] { return &Family::of(stated); });
  if (job.is_main_process()) {
    const bool may_be_tied = stated.value(kTiedKey, json()) != false;
    weights_ = StoredWeights::survey(path_, may_be_tied ? family_->embedding : "");
    is_byte_level_ = !has_tokenizer(path_) && (!weights_.exist || has_byte_vocabulary(stated) ||
                                               stated.value(kByteLevelKey, json()) == true);
  }
  std::tie(weights_, is_byte_level_) = job.broadcast(std::pair(weights_, is_byte_level_));
}

const std::string& ModelFolder::title() const { return family_->title; }

json ModelFolder::config() const {
  json found = parse_config(config_text_);
  // As in Transformers, tensors that differ are not tied. For T5 the key means more than that.
  if (weights_.head == models::StoredHead::kOwn && family_->model_type != "t5") {
    found[kTiedKey] = false;
  }
  return found;
}

std::string ModelFolder::settings() const {
  json kept = config();
  for (const char* key : {"architectures", "dtype", "torch_dtype", "transformers_version",
                          "_name_or_path", "use_cache", kByteLevelKey}) {
    kept.erase(key);
  }
  return kept.dump();
}

ModulePointer ModelFolder::make_model(const BuildOptions& options) const {
  json used = config();
  if (options.dropout) {
    for (const std::string& key : family_->dropout_keys) used[key] = *options.dropout;
  }
  return blaming(path_ / kConfigName, [&] {
    return init_empty_weights([&] {
      ModulePointer model = family_->make(used, weights_.head);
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

std::shared_ptr<models::LanguageModel> ModelFolder::make_language_model(
    const BuildOptions& options) const {
  auto model = std::dynamic_pointer_cast<models::LanguageModel>(make_model(options));
  if (!model) {
    throw Error(fmt::format("{} holds a {}, which is no language model", path_.string(), title()));
  }
  model->call_blocks_through(&maybe_checkpoint<models::Block, std::vector<torch::Tensor>>);
  return model;
}

PrepareOptions ModelFolder::prepare_options(const models::LanguageModel& model,
                                            LoadMode mode) const {
  PrepareOptions options = weights_.exist ? weight_options(mode) : PrepareOptions{};
  options.plan.head_width = model.traits().head_width;
  return options;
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

models::GenerationConfig ModelFolder::generation_config(const models::TextTraits& traits,
                                                        const json& defaults,
                                                        const json& overrides) const {
  const bool has_its_own = fs::exists(fs::symlink_status(path_ / kGenerationConfigName));
  const fs::path file = path_ / (has_its_own ? kGenerationConfigName : kConfigName);
  return blaming(file, [&] {
    json merged = has_its_own ? json::object() : family_->special_tokens;
    merged.update(parse_config(read_whole_file(file, kLargestConfigBytes)));
    const bool samples = merged.value("do_sample", json()) == true;
    for (const auto& entry : defaults.items()) {
      if (!samples && merged[entry.key()].is_null()) merged[entry.key()] = entry.value();
    }
    if (overrides.contains("max_length")) merged.erase("max_new_tokens");
    merged.update(overrides);
    return models::read_generation_config(merged, traits);
  });
}

std::vector<fs::path> ModelFolder::copy_to(const fs::path& output, const SavedModel& model) const {
  json saved = config();
  saved["architectures"] = json::array({model.class_name});
  if (model.is_byte_level && !has_byte_vocabulary(saved)) saved[kByteLevelKey] = true;
  write_config(std::move(saved), output, model.dtype);
  return copy_model_files(path_, output);
}

std::vector<fs::path> copy_foreign_model(const fs::path& input, const fs::path& config_folder,
                                         const fs::path& output, c10::ScalarType dtype) {
  write_config(parse_config(read_whole_file(config_folder / kConfigName, kLargestConfigBytes)),
               output, dtype);
  return copy_model_files(input, output);
}

}  // namespace muster::hub
