#include "apps/train/token_dataset.h"

#include <fmt/format.h>
#include <muster/tensor_file.h>

#include "apps/train/text_dataset.h"
#include "models/hub/file_kinds.h"
#include "models/hub/input_check.h"

namespace muster::train {

namespace fs = std::filesystem;

namespace {

constexpr std::int64_t kBytesInRow = 128;
constexpr std::int64_t kTokensInRow = 1024;

std::int64_t within_context(std::int64_t length, const models::TextTraits& model) {
  return std::min(
      {length, model.max_positions.value_or(length), model.context_length.value_or(length)});
}

std::optional<std::int64_t> length_in_data(const Arguments& arguments, const char* name) {
  for (const TensorInfo& tensor :
       has_tensors(arguments) ? describe_tensors(arguments.data) : std::vector<TensorInfo>()) {
    if (tensor.name == name && tensor.shape.size() == 2 && tensor.shape[1] > 0) {
      return tensor.shape[1];
    }
  }
  return std::nullopt;
}

/// Rows of one length: tensors of ids, or the bytes of a text.
class TokenDataset {
 public:
  TokenDataset(const fs::path& file, bool are_bytes, std::optional<std::int64_t> length,
               const models::TextTraits& model, const hub::InputCheck& check);

  TensorMap select(const at::Tensor& rows) const;
  std::size_t size() const { return static_cast<std::size_t>(ids_.size(0)); }
  std::string fingerprint() const;

 private:
  void read_bytes(const fs::path& file, std::int64_t length, const hub::InputCheck& check);
  void read_tensors(const fs::path& file, const hub::InputCheck& check);

  bool has_encoder_;
  at::Tensor ids_;
  at::Tensor mask_;
  at::Tensor labels_;
};

TokenDataset::TokenDataset(const fs::path& file, bool are_bytes, std::optional<std::int64_t> length,
                           const models::TextTraits& model, const hub::InputCheck& check)
    : has_encoder_(model.has_encoder()) {
  const std::int64_t limit = within_context(kBytesInRow, model);
  are_bytes ? read_bytes(file, length.value_or(limit), check) : read_tensors(file, check);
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

}  // namespace

TokenData read_tokens(PartialState& job, apps::TextHelper& helper, const fs::path& file,
                      const Arguments& arguments, const TextModel& model) {
  using enum hub::DataKind::Form;
  const std::string preface = "cannot train on " + file.string();
  const hub::InputCheck check(preface);
  if (std::error_code error; !fs::is_regular_file(file, error)) {
    check.refuse(error ? error.message() : "it is not a file");
  }
  const hub::DataKind kind = hub::DataKind::of(file);
  const apps::DataFlags& flags = arguments.data_flags;
  const bool has_flags = flags.format || flags.encoding || flags.is_chat || !flags.columns.empty();
  if (kind.form == kOther && !flags.encoding) {
    check.refuse(fmt::format("it is {}; {}", kind.name, kind.preparation));
  }
  if (kind.form == kTensors && has_flags) {
    check.refuse("it holds token ids already; leave out the flags for reading text");
  }
  const bool are_bytes =
      kind.form == kPlainText && model.is_byte_level && !model.traits.has_encoder() && !has_flags;
  if (kind.form == kTensors || are_bytes) {
    const TokenDataset tokens(file, are_bytes, arguments.seq_len, model.traits, check);
    return {{tokens.size(), std::bind_front(&TokenDataset::select, tokens),
             std::bind_front(&TokenDataset::fingerprint, tokens)},
            are_bytes};
  }

  const models::TextTraits& traits = model.traits;
  nlohmann::json settings = {{"model", model.folder.string()},
                             {"vocab_size", traits.vocab_size},
                             {"has_encoder", traits.has_encoder()},
                             {"is_byte_level", model.is_byte_level},
                             {"as_chat", flags.is_chat}};
  if (arguments.seq_len) {
    check.require_context(*arguments.seq_len, traits);
    settings["seq_len"] = *arguments.seq_len;
  }
  for (const std::optional<std::int64_t>& limit : {traits.max_positions, traits.context_length}) {
    if (limit) settings["context"] = std::min(*limit, settings.value("context", *limit));
  }
  const nlohmann::json made = helper.make_once(
      job, {{"do", "rows"}, {"data", apps::data_file(file, flags)}, {"settings", settings}},
      preface);
  for (const nlohmann::json& note : made.at("notes")) {
    job.print(file.string(), ": ", note.get<std::string>());
  }
  return {map_token_files(made, traits.has_encoder()), model.is_byte_level};
}

bool has_tensors(const Arguments& arguments) {
  return !arguments.data.empty() &&
         hub::DataKind::of(arguments.data).form == hub::DataKind::Form::kTensors;
}

std::int64_t example_length_for(const Arguments& arguments, const TextModel& model) {
  return length_in_data(arguments, "input_ids")
      .value_or(within_context(model.is_byte_level ? kBytesInRow : kTokensInRow, model.traits));
}

TensorMap example_tokens(const Arguments& arguments, const TextModel& model, std::int64_t rows,
                         std::int64_t length) {
  hub::InputCheck("cannot plan for that --seq-len").require_context(length, model.traits);
  const at::Tensor ids = at::zeros({rows, length}, at::kLong);
  TensorMap batch = {{"ids", ids}, {"targets", ids}};
  if (model.traits.has_encoder()) {
    batch["mask"] = at::ones({rows, length}, at::kBool);
    const std::int64_t inputs = length_in_data(arguments, "input_ids").value_or(length);
    const std::int64_t labels = length_in_data(arguments, "labels").value_or(inputs);
    batch["targets"] = at::zeros({rows, ((labels * length) + inputs - 1) / inputs}, at::kLong);
  }
  if (!has_tensors(arguments) && !model.is_byte_level) {
    batch["lengths"] = at::full({rows}, length, at::kLong);
  }
  return batch;
}

std::int64_t tokens_in(const TensorMap& batch, std::int64_t rows) {
  if (!batch.contains("lengths")) return rows * batch.at("ids").size(1);
  return batch.at("lengths").slice(0, 0, rows).sum().item<std::int64_t>();
}

}  // namespace muster::train
