#include "apps/hub/model_files.h"

#include <algorithm>
#include <regex>

#include "core/weights/file.h"
#include "settings/fail.h"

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

void copy_whole(const fs::path& from, const fs::path& to) {
  if (std::error_code absent; !fs::is_regular_file(from, absent)) return;
  core::make_folders(to.parent_path());
  core::write_whole_file(to, core::read_whole_file(from, kLargestTokenizerBytes));
}

}  // namespace

bool has_tokenizer(const fs::path& folder) {
  return !files_like(folder, {kTokenizerFiles}).empty();
}

void refuse_adapter(const fs::path& folder) {
  const std::vector<fs::path> files = files_like(folder, {kAdapterFiles});
  if (files.empty()) return;
  fail(
      "{} belongs to a PEFT adapter, which this program cannot apply; merge it into the model with "
      "PEFT's merge_and_unload(), or for the base model give --model a folder without it",
      (folder / std::ranges::min(files)).string());
}

void copy_model_files(const fs::path& input, const fs::path& output) {
  if (fs::equivalent(input, output)) return;
  const auto copied = files_like(input, {kTokenizerFiles, kSettingsFiles, kCodeFiles});
  for (const fs::path& name : copied) copy_whole(input / name, output / name);
  for (const fs::path& name : files_like(input, {kPaperFiles})) {
    if (!fs::exists(fs::symlink_status(output / name))) copy_whole(input / name, output / name);
  }
  for (const fs::path& name :
       files_like(output, {kTokenizerFiles, kSettingsFiles, kAdapterFiles, kOtherWeightFiles})) {
    if (std::ranges::count(copied, name) > 0) continue;
    std::error_code error;
    fs::remove(output / name, error);
    if (error) fail("cannot remove the outdated {}: {}", (output / name).string(), error.message());
  }
  if (std::error_code absent; fs::is_empty(output / kTemplatesFolder, absent)) {
    fs::remove(output / kTemplatesFolder, absent);
  }
}

}  // namespace muster::hub
