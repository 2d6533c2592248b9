#pragma once

#include <unistd.h>

#include <filesystem>
#include <memory>

// Note [Fencing]
// When an elastic job has started its ranks again, those of an earlier start may still live: cut
// off, or suspended with the folder's lock in their hands and a rename to come. No check of theirs
// could help, since they may be suspended just after it.
//
// So each rank has a symbolic link in the folder that leads to the folder itself, and renames and
// removes only through that. A later start removes the links of earlier ones before it reads
// anything, and from then on the system refuses their calls.
namespace muster::state {

/// This rank's link in a folder of checkpoints.
class Fence {
 public:
  /// Null unless this is a rank of an elastic job, and the folder can be written. The accelerators
  /// of one process share one. Throws if a later start has been there.
  static std::shared_ptr<Fence> enter(const std::filesystem::path& folder);
  /// For a job that has got the folder's lock: removes the links that other jobs have left.
  static void remove_foreign(const std::filesystem::path& folder);

  explicit Fence(std::filesystem::path link) : link_(std::move(link)) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence();

  /// The folder, for as long as no later start has come.
  const std::filesystem::path& path() const { return link_; }
  /// Shuts out the earlier starts. Returns whether there were any; only the first call looks.
  bool evict_earlier();

 private:
  std::filesystem::path link_;
  bool has_evicted_ = false;
  pid_t owner_ = ::getpid();
};

}  // namespace muster::state
