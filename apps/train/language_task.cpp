#include <fmt/format.h>

#include <iostream>

#include "apps/train/task.h"
#include "apps/train/token_dataset.h"
#include "models/hub/model_files.h"
#include "models/label_loss.h"

namespace muster::train {
namespace {

class LanguageTask final : public Task {
 public:
  LanguageTask(Accelerator& accelerator, const Arguments& arguments)
      : arguments_(arguments), folder_(accelerator, arguments.model) {
    torch::manual_seed(arguments.seed);
    model_ = std::dynamic_pointer_cast<models::LanguageModel>(
        folder_.make_model({.dropout = arguments.dropout}));
    if (!model_) {
      throw Error(fmt::format(
          "{} holds a {}, but of folders this program trains only GPT-2, Llama and T5; export the "
          "model with its loss, and give --model that file",
          arguments.model.string(), folder_.title()));
    }
    model_->call_blocks_through(&maybe_checkpoint<models::Block, std::vector<torch::Tensor>>);
  }

  ModuleRef model() const override { return model_; }
  std::string title() const override { return folder_.title(); }
  std::filesystem::path source_of_weights() const override { return prepare_options().weights; }
  std::string settings() const override { return folder_.settings(); }

  PrepareOptions prepare_options() const override {
    PrepareOptions options =
        folder_.weights().exist ? folder_.weight_options(arguments_.load_mode) : PrepareOptions{};
    options.plan.head_width = model_->traits().head_width;
    return options;
  }

  Dataset read_data(const std::filesystem::path& file) override {
    const TokenDataset tokens(file, arguments_.seq_len, folder_, model_->traits());
    if (!trains_on_bytes_) trains_on_bytes_ = tokens.is_bytes();
    return {tokens.size(), std::bind_front(&TokenDataset::select, tokens),
            std::bind_front(&TokenDataset::fingerprint, tokens)};
  }

  const char* unit() const override { return "tokens"; }
  std::int64_t units_in(const TensorMap& batch) const override { return batch.at("ids").numel(); }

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
    for (const auto& file : folder_.copy_to(arguments_.output, saved_as(dtype))) {
      std::cout << "removed the outdated " << file.string() << '\n';
    }
  }

 private:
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
    return {models::label_loss(*model_, {batch.at("ids"), mask}, targets, reduction), labels};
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
