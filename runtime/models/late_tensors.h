#pragma once

#include <set>

#include "runtime/models/prepared_models.h"

namespace muster::detail {

/// Finds parameters and buffers that were registered after `prepare`, which a checkpoint would
/// lack.
class LateTensors {
 public:
  void add(const torch::nn::Module& model);
  void clear() { watched_.clear(); }
  /// Throws for one that no other prepared model has either.
  void require_none(const PreparedModels& models) const;

 private:
  struct Watched {
    std::weak_ptr<const torch::nn::Module> module;
    std::string prefix;
    std::set<std::string> names;
  };

  std::vector<Watched> watched_;
};

}  // namespace muster::detail
