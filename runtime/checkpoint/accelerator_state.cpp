// The Accelerator's functions for checkpoints.

#include <muster/accelerator.h>

#include "base/elastic.h"
#include "base/error_channel.h"
#include "runtime/checkpoint/manager.h"
#include "runtime/checkpoint/preemption.h"

namespace muster {

std::filesystem::path Accelerator::save_state(const std::filesystem::path& folder,
                                              const SaveStateOptions& options) {
  training_->before_save();
  return checkpoints_->save(folder, options);
}

void Accelerator::wait_for_save() { checkpoints_->saver().wait(); }

std::uint64_t Accelerator::load_state(const std::filesystem::path& path,
                                      const LoadStateOptions& options) {
  training_->before_load();
  return checkpoints_->load(path, options, /*may_start_afresh=*/false).value_or(0);
}

std::optional<std::uint64_t> Accelerator::load_state_if_any(const std::filesystem::path& path,
                                                            const LoadStateOptions& options) {
  training_->before_load();
  return checkpoints_->load(path, options, /*may_start_afresh=*/true);
}

void Accelerator::register_for_checkpointing(const std::string& name,
                                             std::function<TensorMap()> get,
                                             std::function<void(const TensorMap&)> set,
                                             const RegisterOptions& options) {
  checkpoints_->add_object(name, {std::move(get), std::move(set), options.per_rank});
}

bool Accelerator::preempted() {
  std::uint64_t& seen = job().preemptions_seen;
  if (!job().signal_handlers) {
    seen = state::preemptions();
    job().signal_handlers = state::catch_preemption();
  }
  if (training_->state().has_unused_gradients()) return false;
  const bool is_elastic = job().settings.is_elastic();
  const std::uint64_t now =
      state::preemptions() + (is_elastic && elastic::is_asked_to_regroup() ? 1 : 0);
  std::vector<std::uint8_t> flags = {std::exchange(seen, now) != now};
  core::any_rank(training_->models().process_group(), "preempted()", flags);
  if (flags.front() == 0) return false;
  if (is_elastic) error_channel::send({&error_channel::kYielded, 1});
  return true;
}

}  // namespace muster
