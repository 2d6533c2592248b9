#include "apps/train/batches.h"

namespace muster::train {
namespace {

LoaderOptions loader_options(const Arguments& arguments, bool shuffle) {
  return {.batch_size =
              static_cast<std::size_t>(arguments.global_batch_size ? 1 : arguments.batch_size),
          .shuffle = shuffle,
          .seed = arguments.seed,
          .split_batches = arguments.split_batches,
          .dispatch_batches = arguments.dispatch_batches,
          .num_workers = arguments.num_workers,
          .global_batch_size = arguments.global_batch_size};
}

}  // namespace

Loader training_loader(Accelerator& accelerator, const Dataset& dataset,
                       const Arguments& arguments) {
  if (!dataset.padded_length || !arguments.shuffle) {
    return accelerator.prepare(dataset, loader_options(arguments, arguments.shuffle));
  }
  return accelerator.prepare(dataset, LengthSampler(dataset, rows_per_step(accelerator, arguments)),
                             loader_options(arguments, /*shuffle=*/false));
}

Loader held_out_loader(Accelerator& accelerator, const Dataset& dataset,
                       const Arguments& arguments) {
  return accelerator.prepare(dataset, loader_options(arguments, /*shuffle=*/false));
}

std::int64_t steps_of_an_epoch(const Accelerator& accelerator, const Loader& loader,
                               const Arguments& arguments) {
  const int batches = arguments.global_batch_size ? 1 : accelerator.gradient_accumulation_steps();
  return ((std::ssize(loader) - 1) / batches) + 1;
}

std::vector<Rows> parts_of(const TensorMap& batch, const Loader& loader,
                           const Accelerator& accelerator, const Arguments& arguments) {
  const auto real = static_cast<std::int64_t>(loader.batch_info().real_examples);
  if (!arguments.global_batch_size) return {{batch, real}};
  const int count = accelerator.gradient_accumulation_steps();
  std::vector<Rows> parts(count);
  for (int part = 0; part < count; ++part) {
    const std::int64_t first = real * part / count;
    const std::int64_t rows = parts[part].real_rows = (real * (part + 1) / count) - first;
    // A rank with no row left still has to use the model as the others do.
    for (const auto& [name, tensor] : batch) {
      parts[part].tensors[name] = tensor.narrow(0, first, std::max<std::int64_t>(rows, 1));
    }
  }
  return parts;
}

std::set<std::int64_t> batch_sizes(const Accelerator& accelerator, const Arguments& arguments,
                                   std::int64_t rows, bool reaches_end) {
  const int ranks = accelerator.data_parallel_group().size();
  if (!arguments.global_batch_size) {
    const std::int64_t full =
        std::max<std::int64_t>(arguments.batch_size / (arguments.split_batches ? ranks : 1), 1);
    return {full, reaches_end && rows % full > 0 ? rows % full : full};
  }
  const std::int64_t full = *arguments.global_batch_size;
  const std::int64_t parts = std::int64_t{ranks} * accelerator.gradient_accumulation_steps();
  std::set<std::int64_t> sizes;
  for (const std::int64_t total : {std::min(rows, full), reaches_end ? rows % full : 0}) {
    if (total > 0) {
      sizes.insert({std::max<std::int64_t>(total / parts, 1), ((total - 1) / parts) + 1});
    }
  }
  return sizes;
}

}  // namespace muster::train
