#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ranges>

#include "apps/common/outputs.h"
#include "apps/train/task.h"
#include "models/hub/model_file.h"

namespace muster::train {
namespace {

class FileTask final : public Task {
 public:
  FileTask(Accelerator& accelerator, const Arguments& arguments)
      : arguments_(arguments),
        file_(arguments.model, {.dropout = arguments.dropout, .keep_noise = arguments.keep_noise}) {
    if (arguments.seq_len) {
      throw Error("--seq-len is for text files, which a model file cannot read");
    }
    if (!arguments.eval_data.empty()) file_.require_evaluable();
    if (arguments.keep_mode || !file_.train()) return;
    accelerator.print(arguments.model.string(),
                      " was saved in evaluation mode, and is switched to training. To leave its "
                      "dropout off and its batch norms frozen, give --keep-mode.");
  }

  ModuleRef model() const override { return file_.module(); }
  std::string title() const override { return file_.title(); }
  std::string settings() const override {
    return fmt::format(R"({{"the checksum of the model's code": "{}"}})", file_.fingerprint());
  }

  std::filesystem::path source_of_weights() const override {
    return arguments_.weights.empty() ? arguments_.model : arguments_.weights;
  }

  PrepareOptions prepare_options() const override {
    return {.weights = arguments_.weights, .load_mode = arguments_.load_mode};
  }

  Dataset read_data(const std::filesystem::path& path) override {
    const hub::InputCheck check("cannot train on " + path.string());
    const TensorMap columns = file_.find_inputs(load_tensors(path), check);
    if (columns.empty()) check.refuse("the model takes no tensors");
    for (const auto& [name, column] : columns) {
      if (column.dim() > 0 && column.size(0) > 0 && column.size(0) == rows_in(columns)) continue;
      check.refuse(
          fmt::format("its {} has the shape {}, but all must start with one number of rows", name,
                      column.sizes().vec()));
    }
    const auto select = [columns](const at::Tensor& rows) {
      TensorMap batch;
      for (const auto& [name, column] : columns) batch[name] = column.index_select(0, rows);
      return batch;
    };
    const auto fingerprint = [columns] {
      const auto tensors = std::views::values(columns);
      return fmt::format("{} rows with the checksum {:016x}", rows_in(columns),
                         checksum_of({tensors.begin(), tensors.end()}));
    };
    return {static_cast<std::size_t>(rows_in(columns)), select, fingerprint};
  }

  void require_batch_size(std::int64_t rows) const override {
    if (file_.fixed_rows().value_or(rows) == rows) return;
    throw Error(fmt::format(
        "{0} was exported for batches of {1} rows, but this run would have one of {2}; export it "
        "with a dynamic first size, or give --batch-size {1} and data with a multiple of {1} rows",
        arguments_.model.string(), *file_.fixed_rows(), rows));
  }

  const char* unit() const override { return "rows"; }
  std::int64_t units_in(const TensorMap& batch) const override { return rows_in(batch); }

  BatchLoss loss(TensorMap batch, std::int64_t real_rows) override {
    // With no real row, the rank still has to use the model as the others do.
    for (auto& [name, tensor] : batch) {
      tensor = real_rows > 0 ? tensor.slice(0, 0, real_rows) : tensor;
    }
    const auto [value, labels, is_sum] = file_.call(batch);
    if (value.numel() != 1 || !value.is_floating_point()) {
      throw Error(fmt::format(
          "the first result of {} has the shape {}, so it is no loss; save a model whose forward "
          "takes the labels too, and returns the loss first",
          arguments_.model.string(), value.sizes().vec()));
    }
    if (torch::GradMode::is_enabled() && !value.requires_grad()) {
      throw Error(fmt::format(
          "the loss of {} depends on no trainable parameter; save the model with gradients on",
          arguments_.model.string()));
    }
    const bool has_labels = labels.defined() && real_rows > 0;
    return {value.reshape({}), has_labels ? labels.item<std::int64_t>() : real_rows, is_sum};
  }

  BatchLoss held_out_loss(TensorMap batch, std::int64_t real_rows) override {
    const auto [value, count, is_sum] = loss(std::move(batch), real_rows);
    const at::Tensor wide = value.to(torch::kDouble);
    return {count > 0 ? wide * (is_sum ? 1 : count) : torch::zeros_like(wide), count};
  }

  std::function<void()> eval() override { return file_.eval(); }

  void require_replaceable_output() const override {
    apps::require_not_an_input("--output", arguments_.output / "model.safetensors",
                               {arguments_.model, arguments_.data, arguments_.eval_data});
  }

  void write_model_files(const std::filesystem::path& /*folder*/) const override {}

  void save(Accelerator& accelerator) override {
    accelerator.save_model(model(), arguments_.output,
                           {.dtype = arguments_.output_dtype, .repeat_tied_weights = true});
  }

 private:
  static std::int64_t rows_in(const TensorMap& batch) { return batch.begin()->second.size(0); }

  const Arguments& arguments_;
  hub::ModelFile file_;
};

}  // namespace

std::unique_ptr<Task> make_file_task(Accelerator& accelerator, const Arguments& arguments) {
  return std::make_unique<FileTask>(accelerator, arguments);
}

}  // namespace muster::train
