#include "apps/train/file_task.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ranges>

#include "apps/common/mesh.h"
#include "apps/common/outputs.h"
#include "models/hub/file_kinds.h"
#include "models/hub/parameters.h"

namespace muster::train {
namespace {

std::int64_t rows_in(const TensorMap& batch) { return batch.begin()->second.size(0); }

bool has_steps_in_parts(const Accelerator& accelerator) {
  return accelerator.data_parallel_group().size() > 1 ||
         accelerator.gradient_accumulation_steps() > 1 || apps::has_pipeline(accelerator);
}

}  // namespace

FileTask::FileTask(Accelerator& accelerator, const Arguments& arguments,
                   const std::filesystem::path& file)
    : arguments_(arguments),
      file_(file, {.dropout = arguments.dropout,
                   .keep_noise = arguments.keep_noise,
                   .loss_is_sum = arguments.loss_reduction.empty()
                                      ? std::nullopt
                                      : std::optional(arguments.loss_reduction == "sum")}),
      has_pipeline_(apps::has_pipeline(accelerator)) {
  if (!file_.loss_is_sum() && has_steps_in_parts(accelerator)) {
    throw Error(fmt::format(
        "the loss of {} has a sum over the rows beside other terms, so the losses of ranks and "
        "batches neither add up nor average to the step's. Make all of it a mean, or say how to "
        "join them with --loss-reduction sum or mean",
        arguments.model.string()));
  }
  if (file_.loss_is_sum() == true && arguments.loss_reduction.empty()) {
    accelerator.print("the loss of ", arguments.model.string(),
                      " is a sum over the rows, so it is summed over the whole step");
  }
  if (arguments.evaluates()) file_.require_evaluable();
  if (arguments.keep_mode || !file_.train()) return;
  accelerator.print(arguments.model.string(),
                    " was saved in evaluation mode, and is switched to training. To leave its "
                    "dropout off and its batch norms frozen, give --keep-mode.");
}

std::filesystem::path FileTask::source_of_weights() const {
  return arguments_.weights.empty() ? arguments_.model : arguments_.weights;
}

PrepareOptions FileTask::prepare_options() const {
  return {.weights = arguments_.weights, .load_mode = arguments_.load_mode};
}

std::string FileTask::settings() const {
  return fmt::format(R"({{"the checksum of the model's code": "{}"}})", file_.fingerprint());
}

Dataset FileTask::read_data(Accelerator& /*accelerator*/, apps::TextHelper& /*helper*/,
                            const std::filesystem::path& path) {
  const hub::InputCheck check("cannot train on " + path.string());
  if (hub::DataKind::of(path).form != hub::DataKind::Form::kTensors) {
    check.refuse(
        "a model file has no tokenizer, and takes safetensors with the arguments of its forward");
  }
  const TensorMap columns = file_.find_inputs(load_tensors(path), check);
  if (arguments_.seq_len) {
    check.refuse("--seq-len is for text files, which a model file cannot read");
  }
  if (columns.empty()) check.refuse("the model takes no tensors");
  for (const auto& [name, column] : columns) {
    if (column.dim() > 0 && column.size(0) > 0 && column.size(0) == rows_in(columns)) continue;
    check.refuse(fmt::format("its {} has the shape {}, but all must start with one number of rows",
                             name, column.sizes().vec()));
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

TensorMap FileTask::example_batch(std::int64_t rows, std::int64_t length) const {
  if (arguments_.data.empty()) return file_.example_inputs(rows, length);
  const auto repeat_first_row = [](TensorMap& columns, std::int64_t count) {
    for (auto& [name, column] : columns) {
      column = column.index_select(0, at::zeros({count}, at::kLong));
    }
  };
  if (first_row_.empty()) {
    first_row_ = file_.find_inputs(load_tensors(arguments_.data),
                                   hub::InputCheck("cannot plan for " + arguments_.data.string()));
    repeat_first_row(first_row_, 1);
  }
  TensorMap batch = first_row_;
  repeat_first_row(batch, rows);
  return batch;
}

void FileTask::require_batch_size(std::int64_t rows) const {
  const std::int64_t fixed = file_.fixed_rows().value_or(rows);
  // A pipeline cuts its batches into those.
  if (fixed == rows || (has_pipeline_ && fixed > 0 && rows % fixed == 0)) return;
  throw Error(fmt::format(
      "{0} was exported for batches of {1} rows, but this run would have one of {2}; export it "
      "with a dynamic first size, or give --batch-size {1} and data with a multiple of {1} rows",
      arguments_.model.string(), *file_.fixed_rows(), rows));
}

TensorMap FileTask::inputs_for(TensorMap batch, std::int64_t real_rows) const {
  // With no real row, the rank still has to use the model as the others do.
  for (auto& [name, tensor] : batch) {
    tensor = real_rows > 0 ? tensor.slice(0, 0, real_rows) : tensor;
  }
  return batch;
}

Layers FileTask::layers() const { return file_.layers(); }

BatchLoss FileTask::loss(const TensorMap& inputs) {
  const auto [value, labels, is_sum] = file_.call(inputs);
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
  return {value.reshape({}), labels.defined() ? labels.item<std::int64_t>() : rows_in(inputs),
          is_sum};
}

BatchLoss FileTask::held_out_loss(const TensorMap& inputs) { return loss(inputs).summed(); }

// A graph may change its buffers in either mode, and the held-out rows must leave no trace.
std::function<void()> FileTask::eval() {
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  for (const at::Tensor& buffer : hub::buffers_of(model())) {
    kept.emplace_back(buffer, buffer.detach().clone());
  }
  return [kept, switch_back = file_.eval()] {
    for (const auto& [buffer, values] : kept) {
      if (!buffer.equal(values)) buffer.detach().copy_(values);
    }
    switch_back();
  };
}

void FileTask::require_replaceable_output() const {
  apps::require_not_an_input("--output", arguments_.output / "model.safetensors",
                             {arguments_.model, arguments_.data, arguments_.eval_data});
}

void FileTask::save(Accelerator& accelerator) {
  accelerator.save_model(model(), arguments_.output,
                         {.dtype = arguments_.output_dtype, .repeat_tied_weights = true});
}

}  // namespace muster::train
