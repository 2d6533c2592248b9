#pragma once

#include <muster/state.h>

#include <future>
#include <list>

#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/folder_lock.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/checkpoint/shares.h"

namespace muster::state {

/// Brings checkpoints onto the disks, one at a time. See Note [Publishing]. Calls are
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

  explicit Saver(core::ProcessGroup& process_group) : process_group_(process_group) {}
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  /// Returns the checkpoint's path. No earlier save may be under way.
  std::filesystem::path save(Order order);
  /// Completes the save that is under way, if all ranks have written their files.
  void poll();
  /// Completes it in any case.
  void wait();
  /// The same without the other ranks, for when the program ends. A failure sets its status.
  void finish_alone();

  /// Keeps other jobs out of the folder from now on, or throws if one is there.
  void lock(const std::filesystem::path& folder, bool makes_folder);
  /// Makes later checkpoints descend from that one.
  void go_on_from(const Manifest& loaded);

  /// Later checkpoints are of other models, so they descend from none so far.
  void clear();

  /// The checkpoints that could not be loaded.
  std::set<std::filesystem::path>& damaged() { return damaged_; }

 private:
  struct Folder {
    std::filesystem::path path;
    FolderLock lock{};
    /// Empty until a save has looked at what is there.
    std::optional<CheckpointDirectory::Standing> standing{};
  };

  struct Save {
    CheckpointDirectory directory;
    SaveStateOptions options;
    Manifest manifest;
    /// Whether this rank does the renaming on its disk.
    bool publishes = false;
    bool has_one_disk = true;
    CheckpointDirectory::Standing standing{};
    /// This rank's share of the manifest, once its files are on the disk.
    std::future<std::string> share{};

    std::filesystem::path staging() const { return directory.staging(manifest.id); }
    std::filesystem::path path() const { return directory.path_of({manifest.step}); }
    Shares shares() const { return Shares(directory.shares(manifest.id)); }
    void write_manifest_of(const std::vector<std::string>& all_shares) const;
  };

  Save begin(const Order& order);
  /// Finds out how many disks there are, and how the save stands to the checkpoints on them.
  void survey(Save& save);
  /// Writes the snapshot on another thread.
  void start_writing(Save save, Manifest written, core::SharedFailure& failure);
  /// For `finish_alone`, which cannot see the files of other disks.
  void share_between_disks(const Save& save, Manifest written) const;
  /// Removes the staging folder before it throws.
  void raise_if_any(const Save& save, core::SharedFailure& failure) const;
  /// Throws unless each rank's files are in a folder that some rank is going to publish.
  void require_files_kept(const Save& save, core::SharedFailure& failure) const;
  void publish(const Save& save) const;
  void complete(Save save);
  void start_branch();

  core::ProcessGroup& process_group_;
  /// Empty before the first save or load.
  std::string run_;
  Line line_;
  /// Empty before the first save after a load.
  std::string branch_;
  /// The one that was used last comes first.
  std::list<Folder> folders_;
  std::set<std::filesystem::path> damaged_;
  /// Whether a save has been completed since the ranks last met in `wait`.
  bool has_cleaned_up_ = false;
  MemorySink snapshot_;
  std::optional<Save> pending_;
  std::future<void> sweeping_;
};

}  // namespace muster::state
