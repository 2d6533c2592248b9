#include "apps/train/model_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <stdexcept>

namespace muster::train {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kConfigName = "config.json";

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
  }
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

/// By renaming, so that a full disk spares the old file, and a link into the hub's cache its
/// target.
void write_file(const fs::path& path, const std::string& text) {
  const fs::path aside = path.string() + ".partial";
  std::ofstream file(aside, std::ios::binary);
  file << text;
  file.close();
  if (!file) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
  fs::rename(aside, path);
}

json parse_config(const std::string& text) {
  if (text.starts_with("version https://git-lfs")) {
    throw std::invalid_argument("it is a Git LFS pointer; run `git lfs pull` in its repository");
  }
  if (text.find('\0') != std::string::npos) {
    throw std::invalid_argument("it is not UTF-8 text (UTF-16, perhaps); save it as UTF-8");
  }
  return json::parse(text);
}

}  // namespace

ModelFolder::ModelFolder(fs::path path) : path_(std::move(path)) {
  const fs::path file = path_ / kConfigName;
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) {
    throw std::invalid_argument(fmt::format(
        "there is no {}; --model takes a folder on this machine that holds one", file.string()));
  }
  config_text_ = read_file(file);
  try {
    config_ = models::Gpt2Config::from_json(parse_config(config_text_));
  } catch (const std::exception& error) {
    throw std::invalid_argument(fmt::format("cannot use {}: {}", file.string(), error.what()));
  }
}

bool ModelFolder::has_weights() const {
  static const std::set<fs::path> extensions = {
      ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".partial", ".incomplete"};
  return std::ranges::any_of(fs::directory_iterator(path_), [](const fs::directory_entry& entry) {
    return extensions.contains(entry.path().extension()) ||
           entry.path().string().ends_with(".index.json");
  });
}

void ModelFolder::copy_to(const fs::path& output) const {
  json config = parse_config(config_text_);
  config["architectures"] = {"GPT2LMHeadModel"};
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = "float32";
  }
  write_file(output / kConfigName, config.dump(2) + "\n");
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json",
        "merges.txt", "special_tokens_map.json", "added_tokens.json"}) {
    if (fs::is_regular_file(path_ / name)) write_file(output / name, read_file(path_ / name));
  }
}

}  // namespace muster::train
