#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

// Note [Publishing]
// A checkpoint is written in a hidden folder and takes its name by a rename, once all ranks have
// synced their files. One that it replaces first moves to `NAME.replaced`, where loading still
// finds it. Nothing is removed until the new one has its name on every disk, and then it is hidden
// first. Of the ranks that share a disk, the one that made the hidden folder does all of this.
namespace muster::state {

/// Whether it has any file that only a checkpoint has. It may be damaged.
bool is_checkpoint(const std::filesystem::path& folder);

/// Throws if it is a checkpoint, which must not get `what` among its own files.
void require_no_checkpoint(const std::filesystem::path& folder, std::string_view what);
/// Whether it is a symbolic link to nothing, as when a disk is not mounted.
bool is_broken_link(const std::filesystem::path& path);

/// A folder of checkpoints, as one rank sees it.
class Shelf {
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

  explicit Shelf(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path path_of(const Item& item) const { return folder_ / item.name(); }
  /// Empty if the folder does not exist.
  std::set<Item> items() const;
  /// Those that only a broken link stands for.
  std::set<Item> broken_links() const;
  /// Throws if a checkpoint that can be read is from another run than `run`.
  void require_run(const std::string& run) const;

  std::filesystem::path staging(const std::string& id) const;
  /// Makes that folder. Returns false if another rank has. Throws if `step` has its name taken.
  bool open_staging(const std::string& id, std::uint64_t step) const;
  /// `damaged` are the paths that could not be loaded. They are not counted on.
  void publish(const std::string& id, std::uint64_t step,
               const std::set<std::filesystem::path>& damaged) const;
  /// Hides what the checkpoint of `step` has made needless. Later steps are left alone.
  void prune(std::uint64_t step, std::size_t limit,
             const std::set<std::filesystem::path>& damaged) const;
  /// Removes what is hidden. During the save `id`, its staging folder stays, and so does any that
  /// has its manifest, since another disk may have published the rest of it.
  void sweep(const std::string& id = "") const;

 private:
  void hide(const Item& item) const;

  std::filesystem::path folder_;
};

}  // namespace muster::state
