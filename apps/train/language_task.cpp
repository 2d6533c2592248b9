
#include <muster/models/label_loss.h>
#include "apps/train/output.h"
#include "apps/train/task.h"
#include "apps/train/token_dataset.h"
#include "models/hub/model_files.h"
#include "models/hub/model_folder.h"

namespace muster::train {
namespace {

class LanguageTask final : public Task {
 public:
  LanguageTask(Accelerator& accelerator, const Arguments& arguments)
      : arguments_(arguments), folder_(accelerator, arguments.model) {
    torch::manual_seed(arguments.seed);
    model_ = folder_.make_language_model({.dropout = arguments.dropout});
  }

  ModuleRef model() const override { return model_; }
  std::string title() const override { return folder_.title(); }
  std::filesystem::path source_of_weights() const override { return prepare_options().weights; }
  std::string settings() const override { return folder_.settings(); }

  PrepareOptions prepare_options() const override {
    return folder_.prepare_options(*model_, arguments_.load_mode);
  }

  std::string peft_task() const override { return text_model().peft_task(); }

  Dataset read_data(Accelerator& accelerator, apps::TextHelper& helper,
                    const std::filesystem::path& file) override {
    TokenData data = read_tokens(accelerator, helper, file, arguments_, text_model());
    if (!trains_on_bytes_) trains_on_bytes_ = data.are_bytes;
    // Its batches are packed.
    if (!model_->traits().has_encoder()) data.dataset.padded_length = {};
    return data.dataset;
  }

  const char* unit() const override { return "tokens"; }
  std::int64_t units_in(const TensorMap& batch, std::int64_t rows) const override {
    return tokens_in(batch, rows);
  }

  BatchLoss loss(TensorMap batch, std::int64_t real_rows) override {
    return loss_of(batch, real_rows, LossReduction::kMean);
  }

  BatchLoss held_out_loss(TensorMap batch, std::int64_t real_rows) override {
    const BatchLoss each = loss_of(batch, real_rows, LossReduction::kNone);
    return {each.value.sum(torch::kDouble), each.count};
  }

  std::function<void()> eval() override {
    model_->eval();
    return [this] { model_->train(); };
  }

  void require_replaceable_output() const override {
    hub::require_replaceable(arguments_.model, arguments_.output,
                             {arguments_.data, arguments_.eval_data});
  }

  void write_model_files(const std::filesystem::path& folder) const override {
    folder_.copy_to(folder, saved_as(c10::kFloat));
  }

  void save(Accelerator& accelerator) override {
    const c10::ScalarType dtype = arguments_.output_dtype.value_or(folder_.weights().dtype);
    accelerator.save_model(model_, arguments_.output, {.dtype = dtype});
    if (!accelerator.is_main_process()) return;
    print_removed(folder_.copy_to(arguments_.output, saved_as(dtype)));
  }

 private:
  TextModel text_model() const {
    return {folder_.path(), model_->traits(), folder_.is_byte_level()};
  }

  hub::SavedModel saved_as(c10::ScalarType dtype) const {
    return {model_->name(), dtype, trains_on_bytes_.value_or(folder_.is_byte_level())};
  }

  BatchLoss loss_of(const TensorMap& batch, std::int64_t real_rows, LossReduction reduction) {
    at::Tensor targets = batch.at("targets");
    if (real_rows < targets.size(0)) {
      targets = targets.clone();
      targets.slice(0, real_rows).fill_(models::kIgnoredLabel);
    }
    // Before the forward pass, so that the host does not wait for that.
    const auto labels = targets.ne(models::kIgnoredLabel).sum().item<std::int64_t>();
    // In a decoder alone, padding on the right is hidden by the causal mask.
    const at::Tensor mask = batch.contains("mask") ? batch.at("mask") : at::Tensor();
    models::Tokens tokens{batch.at("ids"), mask};
    if (batch.contains("lengths") && !model_->traits().has_encoder()) {
      const at::Tensor lengths =
          batch.at("lengths").slice(0, 0, std::max<std::int64_t>(real_rows, 1)).cpu();
      const auto* first = lengths.const_data_ptr<std::int64_t>();
      tokens.lengths.assign(first, first + lengths.numel());
      tokens.ids = packed(tokens.ids, tokens.lengths);
      targets = packed(targets, tokens.lengths);
    }
    return {models::label_loss(*model_, tokens, targets, reduction), labels};
  }

  /// One row of the first rows, without their padding.
  static at::Tensor packed(const at::Tensor& rows, const std::vector<std::int64_t>& lengths) {
    std::vector<at::Tensor> parts;
    parts.reserve(lengths.size());
    for (const std::int64_t length : lengths)
      parts.push_back(rows[std::ssize(parts)].narrow(0, 0, length));
    return at::cat(parts).unsqueeze(0);
  }

  const Arguments& arguments_;
  hub::ModelFolder folder_;
  std::shared_ptr<models::LanguageModel> model_;
  std::optional<bool> trains_on_bytes_;
};

}  // namespace

std::unique_ptr<Task> make_language_task(Accelerator& accelerator, const Arguments& arguments) {
  return std::make_unique<LanguageTask>(accelerator, arguments);
}

}  // namespace muster::train
