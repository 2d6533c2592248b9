#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/checkpoint/loaders.h"
#include "runtime/checkpoint/saver.h"
#include "runtime/step/training.h"

namespace muster::detail {

/// Saves and loads all that one accelerator's training consists of.
class CheckpointManager {
 public:
  struct Object {
    std::function<TensorMap()> get;
    std::function<void(const TensorMap&)> set;
    bool is_per_rank = false;
  };

  explicit CheckpointManager(std::shared_ptr<Training> training);
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager();

  void add_object(const std::string& name, Object object);
  state::Saver& saver() { return saver_; }

  // These three are collective.
  std::filesystem::path save(const std::filesystem::path& folder, const SaveStateOptions& options);
  /// Empty if there is no checkpoint, and `may_start_afresh`.
  std::optional<std::uint64_t> load(const std::filesystem::path& given,
                                    const LoadStateOptions& options, bool may_start_afresh);
  void clear();

 private:
  void capture_models(state::Saver::Order& order, state::Part& own) const;
  void capture_objects(nlohmann::json& state, state::Part& own) const;
  void restore_into_present_shapes(state::Reader& reader, const std::filesystem::path& path,
                                   const LoadStateOptions& options);
  void restore_model(std::size_t index, state::LoadPlan& load_plan) const;
  void restore_objects(state::LoadPlan& load_plan) const;
  void restore(state::Reader& reader, const std::filesystem::path& path,
               const LoadStateOptions& options);

  std::shared_ptr<Training> training_;
  std::map<std::string, Object> objects_;
  state::LoaderPlaces loaders_;
  state::Saver saver_;
  bool has_mentioned_blocking_ = false;
};

}  // namespace muster::detail
