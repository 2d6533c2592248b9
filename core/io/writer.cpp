#include "core/io/writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/fail.h"
#include "core/io/checkpoint.h"
#include "core/text.h"

namespace muster::core {
namespace {

namespace fs = std::filesystem;

/// The first tensor of each shard, and then the end.
std::vector<std::size_t> shard_bounds(const std::vector<TensorSpec>& tensors, std::uint64_t limit) {
  std::vector<std::size_t> bounds = {0};
  std::uint64_t filled = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if ((filled > 0 && filled + tensors[i].bytes() > limit) || i - bounds.back() == kMaxTensors) {
      bounds.push_back(i);
      filled = 0;
    }
    filled += tensors[i].bytes();
  }
  bounds.push_back(tensors.size());
  return bounds;
}

/// What could not be loaded must not replace what can.
void require_loadable(const fs::path& path, std::span<const TensorSpec> tensors) {
  if (tensors.size() > kMaxTensors) {
    fail("cannot save {} tensors in {}: a file may hold {}; save them in several files",
         tensors.size(), path.string(), kMaxTensors);
  }
  for (const TensorSpec& tensor : tensors) {
    if (tensor.shape.size() > kMaxDimensions) {
      fail("cannot save '{}': it has {} dimensions, and a file may hold {}; reshape it",
           tensor.name, tensor.shape.size(), kMaxDimensions);
    }
    if (tensor.overflows()) {
      fail("cannot save '{}': the sizes in its shape {} are too large to multiply; reshape it",
           tensor.name, shape_text(tensor.shape));
    }
  }
}

void require_loadable(const fs::path& path, std::string_view text) {
  const std::optional<std::string> excess =
      text.size() > kLargestJsonBytes
          ? fmt::format("has {} bytes, more than {}", text.size(), kLargestJsonBytes)
          : json_excess(text, kWeightsJsonLimits);
  if (excess) {
    fail("cannot save {}: its list of tensors {}; save fewer tensors, or give them shorter names",
         path.string(), *excess);
  }
}

void remove_file(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) fail("cannot remove the outdated {}: {}", path.string(), error.message());
}

}  // namespace

CheckpointWriter::CheckpointWriter(const fs::path& file, std::vector<TensorSpec> tensors)
    : tensors_(std::move(tensors)) {
  add_file(file, 0, tensors_.size());
}

CheckpointWriter::CheckpointWriter(const fs::path& folder, std::vector<TensorSpec> tensors,
                                   std::uint64_t max_shard_bytes)
    : folder_(folder), tensors_(std::move(tensors)) {
  make_folders(folder);
  remove_others(R"(\.\d+\.partial)");  // Left by a save that was killed.

  const std::vector<std::size_t> bounds = shard_bounds(tensors_, max_shard_bytes);
  const std::size_t shards = bounds.size() - 1;
  if (shards == 1) {
    add_file(folder / kSingleFileName, 0, tensors_.size());
    return;
  }
  for (std::size_t shard = 0; shard < shards; ++shard) {
    add_file(folder / fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards),
             bounds[shard], bounds[shard + 1]);
  }
  nlohmann::json index;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    index["weight_map"][tensors_[i].name] = file_names_[file_of_[i]];
    total += tensors_[i].bytes();
  }
  index["metadata"]["total_size"] = total;
  const std::string text = index.dump(2) + "\n";
  require_loadable(folder / kIndexFileName, text);
  files_.emplace_back(folder / kIndexFileName).append(std::as_bytes(std::span(text)));
  file_names_.emplace_back(kIndexFileName);
}

bool CheckpointWriter::comes_before(at::ScalarType first, at::ScalarType second) {
  return c10::elementSize(first) > c10::elementSize(second);
}

void CheckpointWriter::add_file(const fs::path& path, std::size_t first, std::size_t end) {
  const auto part = std::span(tensors_).subspan(first, end - first);
  require_loadable(path, part);
  const std::string header = make_header({part.begin(), part.end()});
  require_loadable(path, std::string_view(header).substr(kLengthBytes));
  file_of_.resize(end, files_.size());
  files_.emplace_back(path).append(std::as_bytes(std::span(header)));
  file_names_.push_back(path.filename().string());
}

void CheckpointWriter::append(const at::Tensor& piece) {
  if (piece.numel() == 0) return;
  while (written_ == tensors_.at(current_).count()) {
    ++current_;
    written_ = 0;
  }
  const at::ScalarType dtype = tensors_[current_].dtype;
  const at::Tensor flat = piece.reshape(-1);
  for_each_piece(flat.numel(), dtype, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor stored =
        flat.narrow(0, first, count).to(at::kCPU, dtype).resolve_conj().resolve_neg().contiguous();
    files_[file_of_[current_]].append(
        {static_cast<const std::byte*>(stored.const_data_ptr()), stored.nbytes()});
  });
  written_ += flat.numel();
}

void CheckpointWriter::publish() {
  for (OutputFile& file : files_) file.close();
  // New shards with the names of old ones replace them one by one. Without its index, a folder that
  // is caught halfway fails to load instead of loading a mixture.
  if (files_.size() > 1 && fs::exists(folder_ / file_names_.front())) {
    remove_file(folder_ / kIndexFileName);
  }
  for (OutputFile& file : files_) file.publish();
  if (!folder_.empty()) remove_others("");
}

void CheckpointWriter::remove_others(const std::string& suffix) const {
  const std::regex ours(
      R"((model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json))" + suffix);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename().string();
    if (std::regex_match(name, ours) && std::ranges::find(file_names_, name) == file_names_.end()) {
      remove_file(entry.path());
    }
  }
}

}  // namespace muster::core
