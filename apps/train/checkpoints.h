#pragma once

#include <muster/accelerator.h>

#include "apps/train/run_record.h"
#include "apps/train/task.h"

namespace muster::train {

/// The first save would be refused too, but only after the steps before it.
void require_fit_for_checkpoints(const Arguments& arguments);
/// The rows of a batch of all ranks, in the folder's latest checkpoint. 0 if there is none.
std::int64_t saved_global_batch(const std::filesystem::path& folder);

/// Throws if --output is a checkpoint, or will be one.
void require_output_beside_checkpoints(const Arguments& arguments);

/// Saves and resumes a run as its flags say.
class Checkpoints {
 public:
  /// Collective. Gives `dataset` the rows that it has in the run that is to be resumed.
  Checkpoints(Accelerator& accelerator, const Task& task, Dataset& dataset,
              const std::optional<Dataset>& held_out, const Arguments& arguments);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints() = default;

  /// Collective. The step of the checkpoint that it has loaded, if any. It refuses another run's.
  std::optional<std::uint64_t> resume(DataLoaderBase& loader, std::int64_t last_step);
  /// Collective.
  void save(std::uint64_t step, std::function<void(const std::filesystem::path&)> on_complete);
  /// Collective. Under --keep-best, saves this step if its held-out loss is the lowest so far, and
  /// then returns true.
  bool keep_if_best(std::uint64_t step, double loss);
  /// Collective. Loads that one, unless the run is at its step. Returns its step if it has.
  std::optional<std::uint64_t> return_to_best(std::uint64_t step);

 private:
  struct Best {
    std::uint64_t step;
    double loss;
  };

  std::filesystem::path best_folder() const { return arguments_.checkpoint_dir / "best"; }
  void require_same_run(DataLoaderBase& loader, bool has_steps_left) const;
  /// For `muster merge-weights`. Only once the folder is known to be this run's.
  void write_model_files();

  Accelerator& accelerator_;
  const Task& task_;
  const Arguments& arguments_;
  std::optional<RunRecord> record_;
  std::string held_out_fingerprint_;
  std::optional<Best> best_;
  bool has_model_files_ = false;
};

}  // namespace muster::train
