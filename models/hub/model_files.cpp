#include "models/hub/model_files.h"

#include <algorithm>
#include <regex>

#include "base/fail.h"
#include "base/file.h"
#include "core/io/peft.h"

namespace muster::hub {

namespace fs = std::filesystem;

namespace {

// Patterns for paths within a folder. They are exact, since they say what may be deleted.
constexpr const char* kTokenizerFiles =
    R"(tokenizer(_config|(\.\d+)*)\.json|tokenizer\.model(\.v\d+)?|vocab\.(json|txt)|merges\.txt|)"
    R"((spiece|sentencepiece(\.bpe)?|tiktoken)\.model|tekken\.json)";
constexpr const char* kSettingsFiles =
    R"((generation|preprocessor|processor)_config\.json|special_tokens_map\.json|)"
    R"(added_tokens\.json|chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja)";
constexpr const char* kAdapterFiles = R"(adapter_config\.json|adapter_model\.(safetensors|bin))";
/// `save_model` removes older safetensors itself.
constexpr const char* kOtherWeightFiles =
    R"((pytorch|tf|flax)_model(-\d{5}-of-\d{5})?\.(bin|h5|msgpack)(\.index\.json)?)";
constexpr const char* kSavedFiles =
    R"(config\.json|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?)";
/// What `auto_map` in a config may refer to.
constexpr const char* kCodeFiles = R"((configuration|modeling|tokenization)_\w+\.py|\w+\.tiktoken)";
constexpr const char* kPaperFiles = R"((README|LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?)";
constexpr const char* kTemplatesFolder = "additional_chat_templates";

constexpr std::uint64_t kLargestTokenizerBytes = std::uint64_t{1} << 30;

/// Relative to the folder.
std::vector<fs::path> files_like(const fs::path& folder,
                                 std::initializer_list<const char*> patterns) {
  std::vector<fs::path> found;
  for (const char* text : patterns) {
    const std::regex pattern(text);
    for (const fs::path& part : {fs::path(), fs::path(kTemplatesFolder)}) {
      std::error_code absent;
      for (const fs::directory_entry& entry : fs::directory_iterator(folder / part, absent)) {
        const fs::path name = part / entry.path().filename();
        if (std::regex_match(name.string(), pattern) && !entry.is_directory(absent)) {
          found.push_back(name);
        }
      }
    }
  }
  return found;
}

std::vector<fs::path> files_to_copy(const fs::path& input) {
  return files_like(input, {kTokenizerFiles, kSettingsFiles, kCodeFiles});
}

/// Those of `output` that would be loaded with the model of `input`, and are not its own.
std::vector<fs::path> stale_files(const fs::path& input, const fs::path& output) {
  if (std::error_code absent; fs::equivalent(input, output, absent)) return {};
  const std::vector<fs::path> copied = files_to_copy(input);
  std::vector<fs::path> stale;
  for (const fs::path& name :
       files_like(output, {kTokenizerFiles, kSettingsFiles, kAdapterFiles, kOtherWeightFiles})) {
    if (std::ranges::count(copied, name) == 0) stale.push_back(output / name);
  }
  std::ranges::sort(stale);
  return stale;
}

void copy_whole(const fs::path& from, const fs::path& to) {
  if (std::error_code absent; !fs::is_regular_file(from, absent)) return;
  make_folders(to.parent_path());
  write_whole_file(to, read_whole_file(from, kLargestTokenizerBytes));
}

}  // namespace

bool has_tokenizer(const fs::path& folder) {
  return !files_like(folder, {kTokenizerFiles}).empty();
}

void refuse_adapter(const fs::path& folder) {
  const std::vector<fs::path> files = files_like(folder, {kAdapterFiles});
  if (files.empty()) return;
  fail(
      "{} belongs to a PEFT adapter, which goes on top of a model; give its folder to --adapter, "
      "and "
      "--model a folder that has only the base model",
      (folder / std::ranges::min(files)).string());
}

void require_replaceable(const fs::path& input, const fs::path& output,
                         const std::vector<fs::path>& data) {
  std::error_code absent;
  for (const fs::path& name : files_like(output, {kSavedFiles, kTokenizerFiles, kSettingsFiles,
                                                  kCodeFiles, kAdapterFiles, kOtherWeightFiles})) {
    for (const fs::path& file : data) {
      if (!fs::equivalent(output / name, file, absent)) continue;
      fail(
          "--output would replace or remove {}, since a model has a file of that name; rename it, "
          "or give --output another folder",
          file.string());
    }
  }
  const std::vector<fs::path> stale = stale_files(input, output);
  if (stale.empty() || fs::exists(output / "config.json", absent)) return;
  fail(
      "{} would be loaded with the new model, and is not from an earlier one in that folder; move "
      "it away, or give --output another folder",
      stale.front().string());
}

void require_room_for_adapter(const fs::path& output) { core::require_room_for_adapter(output); }

std::vector<fs::path> copy_model_files(const fs::path& input, const fs::path& output) {
  if (fs::equivalent(input, output)) return {};
  for (const fs::path& name : files_to_copy(input)) copy_whole(input / name, output / name);
  for (const fs::path& name : files_like(input, {kPaperFiles})) {
    if (!fs::exists(fs::symlink_status(output / name))) copy_whole(input / name, output / name);
  }
  std::vector<fs::path> stale = stale_files(input, output);
  for (const fs::path& file : stale) {
    std::error_code error;
    fs::remove(file, error);
    if (error) fail("cannot remove the outdated {}: {}", file.string(), error.message());
  }
  if (std::error_code absent; fs::is_empty(output / kTemplatesFolder, absent)) {
    fs::remove(output / kTemplatesFolder, absent);
  }
  return stale;
}

}  // namespace muster::hub
