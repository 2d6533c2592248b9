#include "apps/train/token_dataset.h"

#include <fmt/format.h>
#include <muster/tensor_file.h>

#include "apps/train/task.h"
#include "models/hub/file_kinds.h"
#include "models/hub/model_files.h"

namespace muster::train {

namespace fs = std::filesystem;

namespace {

constexpr std::int64_t kDefaultLength = 128;

[[noreturn]] void refuse_unconverted(const hub::DataKind& kind, const fs::path& file,
                                     const hub::ModelFolder& folder, bool has_encoder,
                                     const hub::InputCheck& check) {
  const bool is_text = kind.form == hub::DataKind::Form::kPlainText;
  std::string advice = hub::conversion_advice(kind, file, folder.path(),
                                              has_encoder && is_text ? "--targets FILE " : "");
  if (!has_encoder && !folder.is_byte_level() && !hub::has_tokenizer(folder.path())) {
    advice +=
        "\nThat needs the model's tokenizer in its folder. If its tokens are bytes, add "
        R"("byte_level": true to its config.json instead.)";
  }
  check.refuse(advice);
}

}  // namespace

TokenDataset::TokenDataset(const fs::path& file, std::optional<std::int64_t> length,
                           const hub::ModelFolder& folder, const models::TextTraits& model)
    : has_encoder_(model.has_encoder()) {
  const hub::InputCheck check("cannot train on " + file.string());
  if (std::error_code error; !fs::is_regular_file(file, error)) {
    check.refuse(error ? error.message() : "it is not a file");
  }
  const hub::DataKind kind = hub::DataKind::of(file);
  if (kind.form == hub::DataKind::Form::kTensors) {
    read_tensors(file, check);
  } else if (kind.form == hub::DataKind::Form::kPlainText && folder.is_byte_level() &&
             !has_encoder_) {
    const std::int64_t limit =
        std::min({kDefaultLength, model.max_positions.value_or(kDefaultLength),
                  model.context_length.value_or(kDefaultLength)});
    read_bytes(file, length.value_or(limit), check);
  } else {
    refuse_unconverted(kind, file, folder, has_encoder_, check);
  }
  if (length && *length != ids_.size(1)) {
    check.refuse(fmt::format("its rows have {} tokens, not {}; --seq-len is for text files",
                             ids_.size(1), *length));
  }
  check.require_context(ids_.size(1), model);
  check.require_in_vocabulary("token id", ids_, model);
  if (!labels_.is_same(ids_)) {
    const at::Tensor is_ignored = labels_.eq(models::kIgnoredLabel);
    if (is_ignored.slice(1, has_encoder_ ? 0 : 1).all().item<bool>()) {
      check.refuse("all of its labels are -100 or padding, so there is nothing to learn");
    }
    check.require_in_vocabulary("label", labels_.masked_fill(is_ignored, 0), model);
  }
}

void TokenDataset::read_bytes(const fs::path& file, std::int64_t length,
                              const hub::InputCheck& check) {
  const auto size = static_cast<std::int64_t>(fs::file_size(file));
  if (size < length) {
    check.refuse(
        fmt::format("its {} bytes do not fill one row of {}; lower --seq-len", size, length));
  }
  // Mapped, so that the ranks share one copy.
  const at::Tensor bytes = at::from_file(file.string(), /*shared=*/false, size, at::kByte);
  labels_ = ids_ = bytes.narrow(0, 0, size / length * length).view({-1, length});
}

void TokenDataset::read_tensors(const fs::path& file, const hub::InputCheck& check) {
  const TensorMap tensors = load_tensors(file);
  ids_ = check.whole_numbers(tensors, "input_ids");
  check.require_only(tensors, {"input_ids", "attention_mask", "labels"});
  const at::Tensor mask = check.mask(tensors, "attention_mask", ids_);
  if (has_encoder_) {
    check.require_no_empty_row(mask);
    mask_ = mask;
    labels_ = check.whole_numbers(tensors, "labels", {ids_.size(0)});
    return;
  }
  if (ids_.size(1) < 2) check.refuse("its rows have one token, so there is no next one to learn");
  labels_ =
      tensors.contains("labels") ? check.whole_numbers(tensors, "labels", ids_.sizes()) : ids_;
  if (!mask.defined()) return;
  // No token attends to a later one, so padding at the end only has to be kept out of the loss.
  if (mask.slice(1, 0, -1).lt(mask.slice(1, 1)).any().item<bool>()) {
    check.refuse("its attention_mask has padding before a token; pad on the right");
  }
  labels_ = labels_.masked_fill(mask.logical_not(), models::kIgnoredLabel);
}

std::string TokenDataset::fingerprint() const {
  return fmt::format("{} rows of {} tokens with the checksum {:016x}", ids_.size(0), ids_.size(1),
                     checksum_of({ids_, mask_, labels_}));
}

TensorMap TokenDataset::select(const at::Tensor& rows) const {
  const at::Tensor labels = labels_.index_select(0, rows).to(at::kLong);
  TensorMap batch = {{"ids", ids_.index_select(0, rows).to(at::kLong)},
                     {"targets", has_encoder_ ? labels : models::next_labels(labels)}};
  if (mask_.defined()) batch["mask"] = mask_.index_select(0, rows);
  return batch;
}

}  // namespace muster::train
