#pragma once

#include <muster/state.h>

#include <future>

#include "runtime/state/parts.h"
#include "runtime/state/shelf.h"

namespace muster::state {

/// Brings checkpoints onto the disks, one at a time. See Note [Publishing]. All calls are
/// collective, and throw the same on all ranks.
class Saver {
 public:
  struct Order {
    std::filesystem::path folder;
    SaveStateOptions options;
    std::uint64_t step = 0;
    bool whole_tensors = false;
    std::vector<Part> parts;
    nlohmann::json state;
  };

  explicit Saver(core::Communicator& communicator) : communicator_(communicator) {}
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  /// Returns the checkpoint's path. No earlier save may be under way.
  std::filesystem::path save(Order order);
  /// Completes the save that is under way, if all ranks have written their files.
  void poll();
  /// Completes it in any case.
  void wait();
  void free_memory();

  /// Makes later checkpoints belong to that run.
  void go_on_with(std::string run);

  /// The checkpoints that could not be loaded.
  std::set<std::filesystem::path>& damaged() { return damaged_; }

 private:
  using Files = std::map<std::string, SavedFile>;

  struct Save {
    Shelf shelf;
    SaveStateOptions options;
    Manifest manifest;
    /// Whether this rank does the renaming on its disk.
    bool is_keeper = false;
    /// This rank's pieces.
    Manifest written{};
    std::future<Files> files{};
  };

  Save begin(const Order& order);
  /// Removes the staging folder before it throws.
  void raise_if_any(const Save& save, core::SharedFailure& failure) const;
  /// Throws unless each rank's files are in a folder that some keeper is going to publish.
  void require_files_kept(const Save& save, core::SharedFailure& failure) const;
  void publish(const Save& save) const;
  void complete(Save save);
  void clean_up(const Save& save);

  core::Communicator& communicator_;
  /// Empty before the first save or load.
  std::string run_;
  /// Those that are known to hold no other run.
  std::set<std::filesystem::path> own_folders_;
  std::set<std::filesystem::path> damaged_;
  bool has_mentioned_later_ones_ = false;
  /// Whether a save has been completed since the ranks last met in `wait`.
  bool has_cleaned_up_ = false;
  MemorySink snapshot_;
  std::optional<Save> pending_;
  std::future<void> sweeping_;
};

}  // namespace muster::state
