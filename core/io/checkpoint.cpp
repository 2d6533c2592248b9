#include "core/io/checkpoint.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "core/io/bad_file.h"
#include "core/io/manifest_checksums.h"
#include "core/io/pytorch/torch_file.h"
#include "core/text.h"

namespace muster::core {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// A dangling link counts, so that opening it explains what is wrong.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

fs::path find_in_folder(const fs::path& folder) {
  // In the order that Transformers looks for them.
  constexpr std::array kNames = {kSingleFileName, kIndexFileName, "pytorch_model.bin",
                                 "pytorch_model.bin.index.json"};
  for (const char* name : kNames) {
    if (is_present(folder / name)) return folder / name;
  }
  fail("{} holds none of {}; check the path, or name the file itself", folder.string(),
       fmt::join(kNames, ", "));
}

WeightFile read_any_format(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  // Asked first, because the length that starts such a file can look like anything.
  if (starts_like_safetensors(*file) || !pytorch::is_torch_file(*file)) {
    return {file, read_header(file), checksums_in_manifest(*file)};
  }
  return pytorch::read_torch_file(file);
}

void add_contents(Checkpoint& checkpoint, WeightFile contents) {
  std::ranges::move(contents.tensors, std::back_inserter(checkpoint.tensors));
  if (contents.checksums.empty()) return;
  checkpoint.checksums.emplace_back(contents.file, std::move(contents.checksums));
}

/// Shard file to the names in it.
std::map<std::string, std::set<std::string>> read_index(const fs::path& path) {
  const InputFile file(path);
  if (file.size() > kLargestJsonBytes) {
    fail("{} has {} bytes, too many for an index; check the path", path.string(), file.size());
  }
  const std::string text = file.read_text(0, file.size());
  if (text.find('\0') != std::string::npos) {
    fail("{} is not UTF-8 text (UTF-16, perhaps); save it as UTF-8", path.string());
  }
  if (const auto excess = json_excess(text, kWeightsJsonLimits)) {
    fail("{} {}, so it is no index of shards; check the path", path.string(), *excess);
  }
  json index;
  try {
    index = json::parse(text);
  } catch (const json::exception& error) {
    refuse_stand_ins(file);
    fail("{} is not valid JSON: {}", path.string(), error.what());
  }
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    fail("{} is not an index of shards: it has no \"weight_map\"", path.string());
  }
  std::map<std::string, std::set<std::string>> shards;
  for (const auto& [name, value] : weight_map->items()) {
    const fs::path shard =
        fs::path(value.is_string() ? value.get<std::string>() : "").lexically_normal();
    if (shard.empty() || shard.is_absolute() || *shard.begin() == ".." ||
        shard.native().find('\0') != std::string::npos) {
      fail("{} must place '{}' in a file inside its own folder", path.string(), name);
    }
    shards[shard.string()].insert(name);
  }
  return shards;
}

void add_shards(Checkpoint& checkpoint, const fs::path& index) {
  for (auto& [shard, names] : read_index(index)) {
    WeightFile contents = read_any_format(index.parent_path() / shard);
    for (const StoredTensor& tensor : contents.tensors) {
      if (names.erase(tensor.spec.name) == 0) {
        fail("{} holds '{}', which {} does not place there; they are not from the same save", shard,
             tensor.spec.name, index.string());
      }
    }
    if (!names.empty()) {
      fail("{} places '{}' in {}, which does not hold it; they are not from the same save",
           index.string(), *names.begin(), shard);
    }
    add_contents(checkpoint, std::move(contents));
  }
}

void read_as_stored(const StoredTensor& stored, std::int64_t first, const at::Tensor& out) {
  stored.read(first, {static_cast<std::byte*>(out.mutable_data_ptr()), out.nbytes()});
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& path) {
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? find_in_folder(path) : path;
  Checkpoint checkpoint{file};
  if (file.extension() == ".json") {
    add_shards(checkpoint, file);
  } else {
    add_contents(checkpoint, read_any_format(file));
  }
  return checkpoint;
}

void Checkpoint::verify(std::size_t part, std::size_t parts) const {
  // The reader that has least takes the next. All come to the same choice.
  std::vector<std::uint64_t> loads(parts);
  for (const auto& [file, of_file] : checksums) {
    for (const Checksum& checksum : of_file) {
      const auto chosen = std::ranges::min_element(loads);
      *chosen += checksum.bytes;
      if (std::cmp_equal(chosen - loads.begin(), part)) checksum.verify(*file);
    }
  }
}

std::size_t Checkpoint::identity() const {
  std::string all;
  for (const auto& [file, of_file] : checksums) all += file->identity() + "\n";
  return std::hash<std::string>{}(all);
}

std::string Checkpoint::fingerprint(bool with_times) const {
  constexpr std::uint64_t kSampleBytes = 256;
  std::string layout;
  for (const StoredTensor& stored : tensors) {
    const auto& [spec, file, offset, strides] = stored;
    layout += fmt::format("{} {} {} {} {} {} {}\n", spec.name, c10::toString(spec.dtype),
                          spec.count(), offset, shape_text(strides), file->size(),
                          with_times ? file->modified().count() : 0);
    std::string sample(std::min(kSampleBytes, spec.bytes()), '\0');
    const std::uint64_t first = (spec.bytes() - sample.size()) / 2 / c10::elementSize(spec.dtype);
    stored.read(static_cast<std::int64_t>(first), std::as_writable_bytes(std::span(sample)));
    layout += sample;
  }
  return fmt::format("{} tensors with the fingerprint {:x}", tensors.size(),
                     std::hash<std::string>{}(layout));
}

void read_elements(const StoredTensor& stored, std::int64_t first, const at::Tensor& out) {
  if (out.is_cpu() && out.scalar_type() == stored.spec.dtype) {
    read_as_stored(stored, first, out);
    return;
  }
  for_each_piece(out.numel(), stored.spec.dtype, [&](std::int64_t start, std::int64_t count) {
    // Pinned, so that the next piece is read while this one goes to the device. LibTorch does not
    // reuse such memory before its copy is done.
    const at::Tensor piece =
        at::empty({count}, at::dtype(stored.spec.dtype).pinned_memory(!out.is_cpu()));
    read_as_stored(stored, first + start, piece);
    const at::Tensor arrived = piece.to(out.device(), piece.scalar_type(), /*non_blocking=*/true);
    out.narrow(0, start, count).copy_(arrived);
  });
}

}  // namespace muster::core
