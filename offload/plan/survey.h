#pragma once

#include <muster/device_map.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/model/blocks.h"
#include "core/model/module_tree.h"
#include "core/model/named_tensors.h"

// A model as the planner sees it.
namespace muster::offload {

using core::ClassNames;

/// What a key of a device map can name: a module, or one name of a tensor.
struct Part {
  std::string path;
  /// Empty for a tensor.
  std::string class_name;
  /// Its index in `NamedTensors`, if it is a tensor.
  std::optional<std::size_t> tensor;
  /// A module's own parameters, its children and its own buffers, in that order.
  std::vector<Part> parts;
  std::size_t parameter_count = 0;
  std::size_t child_count = 0;

  std::span<const Part> children() const {
    return std::span(parts).subspan(parameter_count, child_count);
  }
  /// A layer is placed, and fetched, as a whole.
  bool is_layer(const ClassNames& whole) const {
    return !path.empty() && (child_count == 0 || whole.contains(class_name));
  }
};

/// Visits `part` and all below it, each before its own parts.
void walk(const Part& part, const std::function<void(const Part&)>& visit);
/// The outermost layers in `part`. They hold all of its tensors.
std::vector<const Part*> layers_in(const Part& part, const ClassNames& whole);
/// Whether `path` is `ancestor` or lies below it.
bool is_within(std::string_view path, std::string_view ancestor);
/// `a.b` gives `""`, `a` and `a.b`.
std::vector<std::string> prefixes_of(const std::string& path);

/// Memory is shared, moved and freed by the storage, so that is what the planner counts.
class Survey {
 public:
  /// `dtype` is what floating-point tensors will be stored as.
  Survey(ModuleRef model, std::optional<c10::ScalarType> dtype);

  const core::ModuleTree& tree() const { return tree_; }
  const core::NamedTensors& named_tensors() const { return named_tensors_; }
  const Part& root() const { return root_; }
  std::optional<c10::ScalarType> dtype() const { return dtype_; }

  /// Storages are numbered in the order of `NamedTensors`.
  std::size_t storage_count() const { return storage_bytes_.size(); }
  std::size_t storage_of(std::size_t tensor) const { return storage_of_[tensor]; }
  std::uint64_t storage_bytes(std::size_t storage) const { return storage_bytes_[storage]; }

  /// All that `part` needs in order to run, tied tensors included.
  std::uint64_t bytes_in(const Part& part) const;

 private:
  core::ModuleTree tree_;
  core::NamedTensors named_tensors_;
  std::optional<c10::ScalarType> dtype_;
  Part root_;
  std::vector<std::size_t> storage_of_;
  std::vector<std::uint64_t> storage_bytes_;
};

}  // namespace muster::offload
