#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/descriptor.h"

// Note [Finishing without the other ranks]
// A program may end while a save is under way, and nothing communicates in a destructor. So the
// thread that has written a rank's files also leaves its share of the manifest in a hidden folder.
// It keeps that file locked until then, which tells a slow rank from one that has failed. An ending
// rank waits for all shares, and the first to rename their folder publishes the checkpoint.
namespace muster::state {

/// The ranks' shares of one manifest, on one disk. Each is a line of text.
class Shares {
 public:
  explicit Shares(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Makes a rank's file. Closing it with no share says that the rank has failed.
  Descriptor open(int rank) const;
  void write(const Descriptor& file, const std::string& share) const;
  /// Adds those of the ranks that have no file here, since they write to other disks.
  void add_missing(const std::vector<std::string>& shares) const;

  /// Returns once one of the ranks that call it has run `publish` with all shares. Throws if a rank
  /// has failed, or has not finished in time.
  void finish(int ranks, double timeout_seconds,
              const std::function<void(const std::vector<std::string>&)>& publish) const;

 private:
  std::filesystem::path file_of(int rank) const { return folder_ / std::to_string(rank); }
  /// Empty if it is still to come, or has been taken.
  std::string read(int rank) const;

  std::filesystem::path folder_;
};

}  // namespace muster::state
