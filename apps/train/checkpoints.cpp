#include "apps/train/checkpoints.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/error.h>

#include <cmath>
#include <fstream>
#include <utility>

#include "apps/common/outputs.h"

namespace muster::train {

namespace fs = std::filesystem;

namespace {

constexpr const char* kManifest = "muster-checkpoint.json";

bool is_checkpoint(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path / kManifest, absent);
}

/// The path itself, or those in it.
std::vector<fs::path> checkpoints_at(const fs::path& path) {
  if (path.empty()) return {};
  if (is_checkpoint(path)) return {path};
  std::vector<fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, absent)) {
    if (entry.path().filename().string().starts_with("checkpoint-") && is_checkpoint(entry)) {
      found.push_back(entry);
    }
  }
  return found;
}

/// Whether the run to be resumed was begun by Muster 0.1, whose checkpoints have no record.
bool resumes_unrecorded_run(const Arguments& arguments) {
  const nlohmann::json::json_pointer objects("/state/objects");
  for (const fs::path& source :
       {arguments.resume ? arguments.checkpoint_dir : fs::path(), arguments.resume_from}) {
    for (const fs::path& checkpoint : checkpoints_at(source)) {
      std::ifstream file(checkpoint / kManifest);
      const auto manifest = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
      if (manifest.contains(objects)) return manifest.at(objects).empty();
    }
  }
  return false;
}

/// Adds rows from the start, until there is a multiple of that number.
void repeat_to_multiple_of(Dataset& dataset, std::size_t count) {
  dataset.select = [select = dataset.select, rows = static_cast<std::int64_t>(dataset.rows)](
                       const at::Tensor& numbers) { return select(numbers.remainder(rows)); };
  dataset.rows = (dataset.rows + count - 1) / count * count;
}

/// Collective. Throws unless each machine that reads the data has the same.
std::string common_fingerprint(Accelerator& accelerator, const Dataset& dataset,
                               const Arguments& arguments) {
  const bool reads = arguments.dispatch_batches ? accelerator.is_main_process()
                                                : accelerator.is_local_main_process();
  const std::vector<std::string> all =
      accelerator.gather_object(reads ? dataset.fingerprint() : std::string());
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].empty() || all[rank] == all.front()) continue;
    throw Error(
        fmt::format("--data has {} on rank 0, but {} on rank {}; give all machines the same file",
                    all.front(), all[rank], rank));
  }
  return all.front();
}

}  // namespace

void require_fit_for_checkpoints(const Arguments& arguments) {
  const fs::path& folder = arguments.checkpoint_dir;
  if (is_checkpoint(folder)) {
    throw Error(
        fmt::format("--checkpoint-dir {} is one checkpoint; give that to --resume-from, and the "
                    "folder above it to --checkpoint-dir",
                    folder.string()));
  }
  apps::require_writable("--checkpoint-dir", folder);
  if (arguments.resume || !arguments.resume_from.empty()) return;
  for (const fs::path& place : {folder, folder / "best"}) {
    const std::vector<fs::path> earlier = checkpoints_at(place);
    if (earlier.empty()) continue;
    throw Error(
        fmt::format("{} is from an earlier run; add --resume to go on with it, or give "
                    "--checkpoint-dir another folder",
                    earlier.front().string()));
  }
}

std::int64_t saved_global_batch(const fs::path& folder) {
  const nlohmann::json::json_pointer rows("/state/loaders/0/global_batch");
  std::vector<fs::path> all = checkpoints_at(folder);
  std::ranges::sort(all, std::greater(),
                    [](const fs::path& path) { return std::pair(path.native().size(), path); });
  for (const fs::path& checkpoint : all) {
    std::ifstream file(checkpoint / kManifest);
    const auto manifest = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
    if (manifest.contains(rows)) return manifest.at(rows);
  }
  return 0;
}

void require_output_beside_checkpoints(const Arguments& arguments) {
  std::error_code absent;
  fs::path output = fs::weakly_canonical(fs::absolute(arguments.output), absent);
  if (!output.has_filename()) output = output.parent_path();
  const bool is_reserved =
      !arguments.checkpoint_dir.empty() && output.filename().string().starts_with("checkpoint-") &&
      output.parent_path() / "" ==
          fs::weakly_canonical(fs::absolute(arguments.checkpoint_dir), absent) / "";
  if (!is_reserved && !is_checkpoint(output)) return;
  throw Error(fmt::format("--output {} is the place of a checkpoint; name another folder",
                          arguments.output.string()));
}

Checkpoints::Checkpoints(Accelerator& accelerator, const Task& task, Dataset& dataset,
                         const std::optional<Dataset>& held_out, const Arguments& arguments)
    : accelerator_(accelerator), task_(task), arguments_(arguments) {
  if (arguments.checkpoint_dir.empty() && arguments.resume_from.empty()) return;
  const std::int64_t rows = rows_per_step(accelerator, arguments);
  if (accelerator.broadcast(accelerator.is_main_process() && resumes_unrecorded_run(arguments))) {
    // Its order and its place are those of a dataset that was filled in this way.
    if (arguments.keep_best) {
      throw Error(
          "a run that Muster 0.1 began has no place for its best loss; leave out --keep-best");
    }
    repeat_to_multiple_of(dataset, static_cast<std::size_t>(rows));
    return;
  }
  const std::string data = common_fingerprint(accelerator, dataset, arguments);
  if (arguments.keep_best) {
    held_out_fingerprint_ = accelerator.broadcast(
        accelerator.is_main_process() ? held_out.value().fingerprint() : std::string());
  }
  record_.emplace(accelerator_, arguments, data, task.settings(), rows);
  accelerator.register_for_checkpointing("muster-train", *record_);
}

std::optional<std::uint64_t> Checkpoints::resume(DataLoaderBase& loader, std::int64_t last_step) {
  // The record tells more about the data than its size does.
  const LoadStateOptions options{.allow_other_data =
                                     record_.has_value() || arguments_.allow_changes};
  std::optional<std::uint64_t> step;
  // A new run finds nothing there, but so has the folder to itself from its start.
  const bool opens_folder =
      !arguments_.checkpoint_dir.empty() && (arguments_.resume || arguments_.resume_from.empty());
  // The best one has its own loss in it, so no crash can part the two.
  if (opens_folder && arguments_.keep_best) {
    step = accelerator_.load_state_if_any(best_folder(), options);
  }
  if (const auto loss =
          step ? record_.value().saved_held_out_loss(held_out_fingerprint_) : std::nullopt) {
    best_ = {*step, *loss};
  }
  if (const auto latest = opens_folder
                              ? accelerator_.load_state_if_any(arguments_.checkpoint_dir, options)
                              : std::nullopt) {
    step = latest;
  }
  if (!step && !arguments_.resume_from.empty()) {
    step = accelerator_.load_state(arguments_.resume_from, options);
  }
  if (step && std::cmp_greater(*step, last_step)) {
    throw Error(fmt::format(
        "the checkpoint is at step {}, past --steps {}; that counts from the start of the run",
        *step, last_step));
  }
  require_same_run(loader, std::cmp_less(step.value_or(0), last_step));
  if (opens_folder) write_model_files();
  return step;
}

void Checkpoints::save(std::uint64_t step, std::function<void(const fs::path&)> on_complete) {
  accelerator_.save_state(arguments_.checkpoint_dir, {.step = step,
                                                      .total_limit = arguments_.keep_checkpoints,
                                                      .asynchronous = arguments_.async_save,
                                                      .on_complete = std::move(on_complete)});
  write_model_files();
}

bool Checkpoints::keep_if_best(std::uint64_t step, double loss) {
  if (!arguments_.keep_best || !std::isfinite(loss) || (best_ && best_->loss <= loss)) return false;
  record_.value().set_held_out_loss(held_out_fingerprint_, loss);
  accelerator_.save_state(best_folder(), {.step = step, .total_limit = 1, .overwrite = true});
  best_ = {step, loss};
  write_model_files();
  return true;
}

std::optional<std::uint64_t> Checkpoints::return_to_best(std::uint64_t step) {
  if (!best_ || best_->step == step) return std::nullopt;
  return accelerator_.load_state(best_folder(), {.allow_other_data = true});
}

void Checkpoints::require_same_run(DataLoaderBase& loader, bool has_steps_left) const {
  if (!record_) return;
  std::vector<std::string> changes = record_->changes(has_steps_left);
  if (!changes.empty() && !arguments_.allow_changes) {
    changes.resize(std::min<std::size_t>(changes.size(), 20));
    throw Error(
        fmt::format("the checkpoint is from a run that differs from this one:\n  {}\nGive what it "
                    "had, or add --allow-changes to go on from its weights and optimizer anyway.",
                    fmt::join(changes, "\n  ")));
  }
  if (!record_->has_other_order()) return;
  LoaderState start_of_pass = loader.state();
  start_of_pass.examples = 0;
  loader.set_state(start_of_pass);
}

void Checkpoints::write_model_files() {
  if (std::exchange(has_model_files_, true) || !accelerator_.is_main_process() ||
      arguments_.has_adapters()) {
    return;
  }
  task_.write_model_files(arguments_.checkpoint_dir / "model-files");
  if (arguments_.keep_best) task_.write_model_files(best_folder() / "model-files");
}

}  // namespace muster::train
