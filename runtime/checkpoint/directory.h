#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/checkpoint/manifest.h"

// Note [Publishing]
// A checkpoint is written in a hidden folder and takes its name by a rename, once all ranks have
// synced their files. One that it replaces first moves to `NAME.replaced`, where loading still
// finds it. Nothing is removed until the new one has its name on every disk, and then it is hidden
// first. Of the ranks that share a disk, the one that made the hidden folder does all of this.
//
// Note [Abandoned checkpoints]
// A run that goes back to an earlier checkpoint leaves others behind, and so does one that saves
// under a lower number. Each save lists those in a file, so that a restart passes over them. They
// are never pruned, and one whose name is needed gets another.
namespace muster::state {

/// Whether it has any file that only a checkpoint has. It may be damaged.
bool is_checkpoint(const std::filesystem::path& folder);

/// Throws if it is a checkpoint, which must not get `what` among its own files.
void require_no_checkpoint(const std::filesystem::path& folder, std::string_view what);
/// Whether it is a symbolic link to nothing, as when a disk is not mounted.
bool is_broken_link(const std::filesystem::path& path);

/// A folder of checkpoints, as one rank sees it.
class CheckpointDirectory {
 public:
  struct Item {
    std::uint64_t step = 0;
    bool is_replaced = false;

    /// Empty for a name that no checkpoint has.
    static std::optional<Item> named(const std::string& name);
    std::string name() const;
    /// The newest comes first.
    bool operator<(const Item& other) const {
      return step != other.step ? step > other.step : !is_replaced && other.is_replaced;
    }
  };

  /// What a save must know of the checkpoints that are there.
  struct Standing {
    /// The paths that could not be loaded. They are not counted on.
    std::set<std::filesystem::path> damaged;
    /// The steps of those that it does not descend from.
    std::set<std::uint64_t> strays;
    /// Whether those are replaced and pruned like the others.
    bool overwrites = false;
  };

  explicit CheckpointDirectory(const std::filesystem::path& folder)
      : CheckpointDirectory(folder, folder) {}
  /// It renames and removes through `fenced`. See Note [Fencing].
  CheckpointDirectory(std::filesystem::path folder, std::filesystem::path fenced)
      : folder_(std::move(folder)), fenced_(std::move(fenced)) {}

  std::filesystem::path path_of(const Item& item) const { return folder_ / item.name(); }
  /// Empty if the folder does not exist.
  std::set<Item> items() const;
  /// Those that only a broken link stands for.
  std::set<Item> broken_links() const;
  /// Those that a restart passes over. See Note [Abandoned checkpoints].
  std::set<std::uint64_t> abandoned() const;
  /// The checkpoints that `next` does not descend from. Throws if one is from another run, unless
  /// it `overwrites`.
  std::set<std::uint64_t> strays(const Manifest& next, bool overwrites) const;

  std::filesystem::path staging(const std::string& id) const;
  std::filesystem::path shares(const std::string& id) const;
  /// Makes the staging folder. Returns false if another rank has. Throws if `step` has its name
  /// taken.
  bool open_staging(const std::string& id, std::uint64_t step) const;
  void publish(const std::string& id, std::uint64_t step, const Standing& standing) const;
  /// Hides what the checkpoint of `step` has made needless. Abandoned ones are left alone.
  void prune(std::uint64_t step, std::size_t limit, const Standing& standing) const;
  /// Removes what is hidden. During the save `id`, its own folders stay, and so does any that
  /// has its manifest, since another disk may have published the rest of it.
  void sweep(const std::string& id = "") const;

 private:
  bool spares(const Item& item, const Standing& standing) const;
  /// Lists the strays, and all above `step`.
  void list_abandoned(std::uint64_t step, const std::set<std::uint64_t>& strays) const;
  void hide(const Item& item) const;
  void rename(const std::string& from, const std::string& to) const;

  std::filesystem::path folder_;
  std::filesystem::path fenced_;
};

}  // namespace muster::state
