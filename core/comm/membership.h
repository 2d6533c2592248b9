#pragma once

#include <string>

namespace muster::core {

/// This process's place in its job, from torchrun's variables.
struct Membership {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int port = 0;
  /// Where a launcher serves the store itself, its host. Empty if that falls to rank 0.
  std::string store_host;
  /// Tells this start of the ranks from others that use the same store.
  std::string run_id;

  static Membership from_environment();
};

}  // namespace muster::core
