#include "apps/train/file_task.h"
#include "apps/train/output.h"
#include "apps/train/token_dataset.h"
#include "models/hub/model_files.h"
#include "models/hub/model_folder.h"

namespace muster::train {
namespace {

class ExportedTask final : public FileTask {
 public:
  /// `made` is the helper's answer.
  ExportedTask(Accelerator& accelerator, const Arguments& given, const nlohmann::json& made)
      : FileTask(accelerator, given, made.at("path").get<std::filesystem::path>() / "model.pt2"),
        export_folder_(made.at("path").get<std::string>()) {
    if (made.at("is_language") != true) return;
    text_ = {.folder = given.model, .traits = {.vocab_size = made.at("vocab_size")}};
    if (made.at("context").is_number()) text_->traits.context_length = made.at("context");
    // The graph has the real one in it.
    if (made.at("has_encoder") == true) text_->traits.decoder_start_token = 0;
  }

  std::string peft_task() const override { return text_ ? text_->peft_task() : ""; }

  Dataset read_data(Accelerator& accelerator, apps::TextHelper& helper,
                    const std::filesystem::path& path) override {
    if (!text_) return FileTask::read_data(accelerator, helper, path);
    return read_tokens(accelerator, helper, path, arguments(), *text_).dataset;
  }

  TensorMap example_batch(std::int64_t rows, std::int64_t length) const override {
    return text_ ? example_tokens(arguments(), *text_, rows, length)
                 : FileTask::example_batch(rows, length);
  }
  std::int64_t example_length() const override {
    return text_ ? example_length_for(arguments(), *text_) : 0;
  }

  const char* unit() const override { return text_ ? "tokens" : FileTask::unit(); }
  std::int64_t units_in(const TensorMap& batch, std::int64_t rows) const override {
    return text_ ? tokens_in(batch, rows) : rows;
  }

  TensorMap inputs_for(TensorMap batch, std::int64_t real_rows) const override {
    if (!text_) return FileTask::inputs_for(std::move(batch), real_rows);
    const at::Tensor& ids = batch.at("ids");
    const at::Tensor& targets = batch.at("targets");
    TensorMap inputs = {{"input_ids", ids}, {"labels", targets}};
    if (text_->traits.has_encoder()) {
      inputs["attention_mask"] =
          batch.contains("mask") ? batch.at("mask").to(at::kLong) : at::ones_like(ids);
    } else {
      // The graph shifts them itself, and padding on the right is hidden by the causal mask.
      inputs["labels"] = targets.roll(1, 1);
    }
    return FileTask::inputs_for(std::move(inputs), real_rows);
  }

  BatchLoss loss(const TensorMap& inputs) override {
    if (!text_) return FileTask::loss(inputs);
    const std::int64_t labels = labels_in(inputs);
    return {FileTask::loss(inputs).value, labels};
  }

  Layers layers() const override {
    Layers layers = FileTask::layers();
    if (text_) {
      layers.weigh = [this](const TensorMap& inputs) {
        return static_cast<double>(labels_in(inputs));
      };
    }
    return layers;
  }

  void require_replaceable_output() const override {
    hub::require_replaceable(arguments().model, arguments().output,
                             {arguments().data, arguments().eval_data});
  }

  void write_model_files(const std::filesystem::path& folder) const override {
    hub::copy_foreign_model(arguments().model, export_folder_, folder, c10::kFloat);
  }

  void save(Accelerator& accelerator) override {
    const Arguments& given = arguments();
    const c10::ScalarType dtype =
        given.output_dtype.value_or(hub::StoredWeights::survey(given.model, "").dtype);
    accelerator.save_model(model(), given.output, {.dtype = dtype, .repeat_tied_weights = true});
    if (!accelerator.is_main_process()) return;
    print_removed(hub::copy_foreign_model(given.model, export_folder_, given.output, dtype));
  }

 private:
  std::int64_t labels_in(const TensorMap& inputs) const {
    const at::Tensor labels =
        inputs.at("labels").slice(1, text_.value().traits.has_encoder() ? 0 : 1);
    return labels.ne(models::kIgnoredLabel).sum().item<std::int64_t>();
  }

  std::filesystem::path export_folder_;
  /// Empty: it is no language model, and the data has its arguments.
  std::optional<TextModel> text_;
};

}  // namespace

std::unique_ptr<Task> make_exported_task(Accelerator& accelerator, const Arguments& arguments) {
  nlohmann::json request = {
      {"do", "export"}, {"model", arguments.model.string()}, {"tensors", nullptr}};
  if (has_tensors(arguments)) request["tensors"] = arguments.data.string();
  const std::string preface =
      fmt::format("{} is a {} model, which is trained through torch.export", arguments.model_name,
                  hub::ModelFolder::foreign_type(arguments.model).value_or(""));
  const nlohmann::json made =
      apps::TextHelper(/*needs_torch=*/true).make_once(accelerator, request, preface);
  return std::make_unique<ExportedTask>(accelerator, arguments, made);
}

}  // namespace muster::train
