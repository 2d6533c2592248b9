#include "apps/train/token_dataset.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/error.h>
#include <muster/tensor_file.h>

#include <fstream>
#include <ranges>

#include "apps/models/gpt2.h"

namespace muster::train {
namespace {

namespace fs = std::filesystem;
using Rows = torch::data::Example<>;

constexpr std::int64_t kDefaultLength = 128;

[[noreturn]] void refuse(const fs::path& file, const std::string& cause) {
  throw Error(fmt::format("cannot train on {}: {}", file.string(), cause));
}

bool holds_tensors(const fs::path& file) {
  std::error_code error;
  if (!fs::is_regular_file(file, error)) refuse(file, error ? error.message() : "it is not a file");
  std::ifstream stream(file, std::ios::binary);
  if (!stream) refuse(file, std::generic_category().message(errno));
  std::string start(32, '\0');
  stream.read(start.data(), std::ssize(start));
  // A Git LFS pointer goes to the reader of tensors, which explains it.
  return file.extension() == ".safetensors" || start.starts_with("version https://git-lfs") ||
         start.substr(4, 5) == std::string("\0\0\0\0{", 5);
}

Rows read_text(const fs::path& file, std::int64_t length) {
  const auto size = static_cast<std::int64_t>(fs::file_size(file));
  if (size < length) {
    refuse(file,
           fmt::format("its {} bytes do not fill one row of {}; lower --seq-len", size, length));
  }
  // Mapped, so that the ranks share one copy.
  const at::Tensor bytes = at::from_file(file.string(), /*shared=*/false, size, at::kByte);
  const at::Tensor rows = bytes.narrow(0, 0, size / length * length).view({-1, length});
  return {rows, rows};
}

Rows read_tensors(const fs::path& file, std::optional<std::int64_t> length) {
  const TensorMap tensors = load_tensors(file);
  const auto ids = tensors.find("input_ids");
  if (ids == tensors.end()) {
    refuse(file, fmt::format("it has no input_ids, only {}", std::views::keys(tensors)));
  }
  const auto whole_numbers = [&](const std::string& name) {
    const at::Tensor& tensor = tensors.at(name);
    if (tensor.dim() != 2 || tensor.sizes() != ids->second.sizes() || tensor.size(0) < 1 ||
        tensor.size(1) < 2) {
      refuse(file, fmt::format(
                       "{} has the shape {}; all tensors must be [rows, length] alike, with a row "
                       "or more of two tokens or more",
                       name, tensor.sizes().vec()));
    }
    at::Tensor whole = tensor.to(at::kLong);
    if (tensor.is_floating_point() && !whole.eq(tensor).all().item<bool>()) {
      refuse(file, name + " must hold whole numbers");
    }
    return whole;
  };
  Rows rows(whole_numbers("input_ids"), {});
  rows.target = tensors.contains("labels") ? whole_numbers("labels") : rows.data;
  if (length && *length != rows.data.size(1)) {
    refuse(file, fmt::format("its rows have {} tokens, not {}; --seq-len is for text files",
                             rows.data.size(1), *length));
  }
  if (tensors.contains("attention_mask")) {
    // No token attends to a later one, so padding at the end only has to be kept out of the loss.
    const at::Tensor padding = whole_numbers("attention_mask").eq(0);
    if (padding.slice(1, 0, -1).gt(padding.slice(1, 1)).any().item<bool>()) {
      refuse(file, "its attention_mask has padding before a token; pad on the right");
    }
    rows.target = rows.target.masked_fill(padding, models::kIgnoredLabel);
  }
  return rows;
}

void require_in_vocabulary(const fs::path& file, const char* what, const at::Tensor& ids,
                           std::int64_t size) {
  const auto [lowest, highest] = at::aminmax(ids);
  const auto worst = (lowest.item<std::int64_t>() < 0 ? lowest : highest).item<std::int64_t>();
  if (worst >= 0 && worst < size) return;
  refuse(
      file,
      fmt::format("row {} has the {} {}, outside the model's vocabulary of {}; use the model's own "
                  "tokenizer, or a larger vocab_size",
                  ids.eq(worst).any(1).nonzero()[0].item<std::int64_t>(), what, worst, size));
}

}  // namespace

TokenDataset::TokenDataset(const fs::path& file, std::optional<std::int64_t> length,
                           const models::Gpt2Config& config, std::size_t global_batch) {
  const Rows rows =
      holds_tensors(file)
          ? read_tensors(file, length)
          : read_text(file, length.value_or(std::min(kDefaultLength, config.n_positions)));
  ids_ = rows.data;
  labels_ = rows.target;
  if (ids_.size(1) > config.n_positions) {
    refuse(
        file,
        fmt::format("rows of {} tokens are longer than the model's {} positions; make them shorter",
                    ids_.size(1), config.n_positions));
  }
  require_in_vocabulary(file, "token id", ids_, config.vocab_size);
  if (!labels_.is_same(ids_)) {
    if (labels_.slice(1, 1).eq(models::kIgnoredLabel).all().item<bool>()) {
      refuse(file, "all of its labels are -100 or padding, so there is nothing to learn");
    }
    require_in_vocabulary(file, "label", labels_.masked_fill(labels_.eq(models::kIgnoredLabel), 0),
                          config.vocab_size);
  }
  padded_rows_ =
      (static_cast<std::size_t>(ids_.size(0)) + global_batch - 1) / global_batch * global_batch;
}

torch::data::Example<> TokenDataset::get_batch(c10::ArrayRef<std::size_t> rows) const {
  const std::vector<std::int64_t> numbers(rows.begin(), rows.end());
  const at::Tensor index = at::tensor(numbers).remainder(ids_.size(0));
  return {ids_.index_select(0, index).to(at::kLong), labels_.index_select(0, index).to(at::kLong)};
}

}  // namespace muster::train
