#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>
#include <muster/state.h>

#include <regex>

#include "base/fail.h"
#include "core/comm/transport.h"
#include "core/io/checkpoint.h"
#include "core/io/peft.h"
#include "core/io/writer.h"
#include "core/model/saver.h"
#include "core/text.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/search.h"

namespace muster {
namespace {

void write_merged(state::Reader& reader, const state::SavedPart& model,
                  const std::filesystem::path& folder, const SaveModelOptions& options) {
  const auto only = [](core::Range range) { return [range](int /*rank*/) { return range; }; };
  std::vector<state::Want> all;
  std::vector<core::TensorSpec> specs;
  for (const auto& [name, saved] : model) {
    if (name.ends_with(core::kNonPersistent)) continue;
    specs.push_back({name, core::stored_type(saved.dtype, options), saved.shape});
    all.push_back({&saved, only({0, specs.back().count()})});
  }
  reader.verify(all);
  std::ranges::stable_sort(specs, core::CheckpointWriter::comes_before, &core::TensorSpec::dtype);
  core::CheckpointWriter writer(folder, specs, options.max_shard_bytes);
  for (const core::TensorSpec& spec : specs) {
    const state::SavedTensor& saved = model.at(spec.name);
    core::for_each_piece(spec.count(), saved.dtype, [&](std::int64_t first, std::int64_t count) {
      const at::Tensor piece = at::empty({count}, saved.dtype);
      reader.read({{&saved, only({first, count}), piece}});
      writer.append(piece);
    });
  }
  writer.publish();
}

void write_adapter(state::Reader& reader, const state::SavedPart& model,
                   const nlohmann::json& config, const std::filesystem::path& folder,
                   const SaveModelOptions& options) {
  TensorMap parameters;
  std::vector<state::Want> all;
  for (const auto& [name, saved] : model) {
    if (!name.ends_with(core::kLoraDown) && !name.ends_with(core::kLoraUp)) continue;
    const at::Tensor flat = (parameters[name] = at::empty(saved.shape, saved.dtype)).view(-1);
    all.push_back(
        {&saved, [count = flat.numel()](int /*rank*/) { return core::Range{0, count}; }, flat});
  }
  reader.verify(all);
  reader.read(all);
  for (auto& [name, tensor] : parameters) {
    tensor = tensor.to(core::stored_type(tensor.scalar_type(), options));
  }
  core::write_peft(folder, config, parameters);
}

/// Transformers loads weights in the type that the config names.
void name_type_in_config(const std::filesystem::path& file, at::ScalarType dtype) {
  constexpr std::uint64_t kLargestBytes = std::uint64_t{1} << 26;
  const std::string text = read_whole_file(file, kLargestBytes);
  auto config = json_excess(text, core::kWeightsJsonLimits)
                    ? nlohmann::ordered_json()
                    : nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) {
    fail("{} is no JSON object, so its dtype cannot be set; mend it, and merge again",
         file.string());
  }
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = core::dtype_text(dtype);
  }
  write_whole_file(file, config.dump(2) + "\n");
}

/// What a model has besides its weights lies there.
std::filesystem::path model_files_beside(const std::filesystem::path& checkpoint) {
  return (std::filesystem::absolute(checkpoint) / ".." / "model-files").lexically_normal();
}

/// Those that would be loaded with the merged model, though they are not its own.
void refuse_stale_files(const std::filesystem::path& source, const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  if (!fs::is_directory(source) || !fs::is_directory(folder)) return;
  const std::regex part_of_a_model(
      R"((generation_|preprocessor_|processor_)?config\.json|adapter_(config|model)\..*|)"
      R"(tokenizer(_config)?\.(json|model)|special_tokens_map\.json|added_tokens\.json|)"
      R"(vocab\.(json|txt)|merges\.txt|spiece\.model|sentencepiece\..*model|)"
      R"(chat_template\.(jinja|json)|additional_chat_templates(/.*)?)");
  std::set<std::string> stale;
  for (const fs::path& place : {folder, folder / "additional_chat_templates"}) {
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(place, absent)) {
      const std::string name = entry.path().lexically_relative(folder).string();
      if (std::regex_match(name, part_of_a_model) && !fs::exists(source / name)) stale.insert(name);
    }
  }
  if (stale.empty()) return;
  fail(
      "{} has files of another model, which would be loaded with this one: {}. Remove them, or "
      "name another folder",
      folder.string(), fmt::join(stale, ", "));
}

void copy_model_files(const std::filesystem::path& source, const std::filesystem::path& folder,
                      const SaveModelOptions& options) try {
  namespace fs = std::filesystem;
  if (!fs::is_directory(source) || fs::equivalent(source, folder)) return;
  const std::vector<fs::path> entries(fs::recursive_directory_iterator(source), {});
  for (const fs::path& entry : entries) {
    const fs::path target = folder / entry.lexically_relative(source);
    if (fs::is_directory(entry)) {
      fs::create_directories(target);
    } else if (!entry.filename().string().starts_with("README") || !fs::exists(target)) {
      fs::remove(target);  // It may be a link into a cache.
      fs::copy_file(entry, target);
    }
  }
  if (options.dtype && fs::exists(source / "config.json")) {
    name_type_in_config(folder / "config.json", *options.dtype);
  }
} catch (const std::filesystem::filesystem_error& error) {
  fail("cannot copy {} into {}: {}", error.path1().string(), folder.string(),
       error.code().message());
}

}  // namespace

void merge_weights(const std::filesystem::path& checkpoint, const std::filesystem::path& folder,
                   const SaveModelOptions& options, std::size_t model) {
  state::require_no_checkpoint(folder, "merged weights");
  const auto alone = core::make_local_transport(c10::kCPU);
  std::set<std::filesystem::path> damaged;
  const auto merge = [&](state::Reader& reader, const std::filesystem::path& path) {
    const state::SavedPart& tensors = reader.manifest().part(state::part_name("model", model));
    if (tensors.empty()) fail("{} has no model {}; they count from 0", path.string(), model);
    const nlohmann::json::json_pointer lora(fmt::format("/models/{}/lora", model));
    if (reader.manifest().state.contains(lora)) {
      write_adapter(reader, tensors, reader.manifest().state.at(lora), folder, options);
      return;
    }
    if (reader.manifest().state.contains(lora.parent_pointer() / "base") ||
        reader.manifest().state.contains(lora.parent_pointer() / "packed")) {
      fail(
          "{} is of a model with quantised weights; load it into that model, and call "
          "Accelerator::save_model",
          path.string());
    }
    if (model == 0) refuse_stale_files(model_files_beside(path), folder);
    write_merged(reader, tensors, folder, options);
    if (model == 0) copy_model_files(model_files_beside(path), folder, options);
  };
  if (!state::load_newest(alone->world(), checkpoint, damaged, merge)) {
    state::fail_no_checkpoint(checkpoint);
  }
}

}  // namespace muster
