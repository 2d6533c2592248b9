
#include <muster/models/label_loss.h>
#include <muster/models/pipelined_model.h>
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

  TensorMap example_batch(std::int64_t rows, std::int64_t length) const override {
    return example_tokens(arguments_, text_model(), rows, length);
  }
  std::int64_t example_length() const override {
    return example_length_for(arguments_, text_model());
  }

  const char* unit() const override { return "tokens"; }
  std::int64_t units_in(const TensorMap& batch, std::int64_t rows) const override {
    return tokens_in(batch, rows);
  }

  TensorMap inputs_for(TensorMap batch, std::int64_t real_rows) const override {
    at::Tensor labels = batch.extract("targets").mapped();
    if (real_rows < labels.size(0)) {
      labels = labels.clone();
      labels.slice(0, real_rows).fill_(models::kIgnoredLabel);
    }
    batch["labels"] = labels;
    for (auto& [name, tensor] : batch) {
      tensor = tensor.slice(0, 0, std::max<std::int64_t>(real_rows, 1));
    }
    return batch;
  }

  BatchLoss loss(const TensorMap& inputs) override { return loss_of(inputs, LossReduction::kMean); }

  BatchLoss held_out_loss(const TensorMap& inputs) override {
    const BatchLoss each = loss_of(inputs, LossReduction::kNone);
    return {each.value.sum(torch::kDouble), each.count};
  }

  Layers layers() const override { return models::loss_layers(model_); }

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

  BatchLoss loss_of(const TensorMap& inputs, LossReduction reduction) {
    const TensorMap packed = models::pack_rows(*model_, inputs);
    const at::Tensor& labels = packed.at("labels");
    // Before the forward pass, so that the host does not wait for that.
    const auto count = labels.ne(models::kIgnoredLabel).sum().item<std::int64_t>();
    return {models::label_loss(*model_, models::tokens_of(packed), labels, reduction), count};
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
