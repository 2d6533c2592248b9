#pragma once

#include <muster/muster.h>

#include <functional>

#include "apps/common/text_helper.h"
#include "apps/train/arguments.h"
#include "apps/train/dataset.h"

namespace muster::train {

struct BatchLoss {
  /// For training, the mean. For evaluating, the sum, in float64.
  at::Tensor value;
  /// The labels or rows that count in it.
  std::int64_t count = 0;
  /// Whether, for training too, it is the sum over the rows.
  bool is_sum = false;

  /// For evaluating, of one for training.
  BatchLoss summed() const {
    const at::Tensor wide = value.to(at::kDouble);
    return {count > 0 ? wide * (is_sum ? 1 : count) : wide.new_zeros({}), count};
  }
};

/// A model of some kind, with what it takes to train it and to save it.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  virtual ModuleRef model() const = 0;
  /// Such as "GPT-2".
  virtual std::string title() const = 0;
  /// Empty: they are new.
  virtual std::filesystem::path source_of_weights() const = 0;
  virtual PrepareOptions prepare_options() const = 0;
  /// PEFT's name for what it does, or nothing.
  virtual std::string peft_task() const { return {}; }
  /// As JSON, what a run that resumes must have kept.
  virtual std::string settings() const = 0;

  /// Collective. Checks the whole file, so that a bad row cannot end a run halfway. --data comes
  /// first.
  virtual Dataset read_data(Accelerator& accelerator, apps::TextHelper& helper,
                            const std::filesystem::path& file) = 0;
  /// For planning: a batch that takes as much memory as any of so many rows would.
  virtual TensorMap example_batch(std::int64_t rows, std::int64_t length) const = 0;
  /// The tokens of its rows where --seq-len does not say. 0: they have none.
  virtual std::int64_t example_length() const = 0;
  /// Throws if the model cannot take a batch of so many rows.
  virtual void require_batch_size(std::int64_t /*rows*/) const {}
  /// What the progress line counts, as "tokens", and how many of them a batch's first rows have.
  virtual const char* unit() const = 0;
  virtual std::int64_t units_in(const TensorMap& batch, std::int64_t rows) const = 0;

  /// What the model is given for a batch. Only the first `real_rows` count; the others keep the
  /// ranks even.
  virtual TensorMap inputs_for(TensorMap batch, std::int64_t real_rows) const = 0;
  virtual BatchLoss loss(const TensorMap& inputs) = 0;
  virtual BatchLoss held_out_loss(const TensorMap& inputs) = 0;
  /// `loss` for a pipeline.
  virtual Layers layers() const = 0;

  /// Switches to evaluation. The result switches back.
  virtual std::function<void()> eval() = 0;

  /// On rank 0, before training. Throws if writing --output would cost the user a file.
  virtual void require_replaceable_output() const = 0;
  /// On rank 0. Writes what the model needs beside its weights.
  virtual void write_model_files(const std::filesystem::path& folder) const = 0;
  /// Collective. Writes --output.
  virtual void save(Accelerator& accelerator) = 0;
};

/// Of all ranks and batches.
inline std::int64_t rows_per_step(const Accelerator& accelerator, const Arguments& arguments) {
  if (arguments.global_batch_size) return *arguments.global_batch_size;
  return arguments.batch_size * accelerator.gradient_accumulation_steps() *
         (arguments.split_batches ? 1 : accelerator.data_parallel_group().size());
}

/// Collective. For a Hugging Face folder with one of the reference models.
std::unique_ptr<Task> make_language_task(Accelerator& accelerator, const Arguments& arguments);
/// Collective. For a folder with any other model of Transformers, which is exported first.
std::unique_ptr<Task> make_exported_task(Accelerator& accelerator, const Arguments& arguments);

}  // namespace muster::train
