#pragma once

#include <map>

#include "core/graph/schema.h"
#include "core/io/pytorch/zip.h"

namespace muster::core::graph {

/// A file of `torch.export.save`: a zip of JSON and raw tensors. Its pickles are never read.
class Archive {
 public:
  static constexpr std::uint64_t kMaxJsonBytes = std::uint64_t{256} << 20;
  static constexpr std::size_t kMaxJsonValues = 20'000'000;
  /// Each graph in another takes seven levels.
  static constexpr std::size_t kMaxJsonDepth = 100;

  /// Throws if it is another kind of file, or has a schema that is not known.
  explicit Archive(std::shared_ptr<const InputFile> file);

  const Json& program() const { return program_; }
  /// Whether it is a part of `state_dict()`.
  bool is_saved(const std::string& name) const { return weights_.contains(name); }
  /// False if it was exported as a fake tensor, or on the meta device.
  bool has_values(const std::string& name) const;
  /// The kind of device that it was exported on.
  const std::string& device_of(const std::string& name) const;
  /// A weight or a constant, whose values stay in the file until they are needed. Names that were
  /// tied give the same tensor.
  at::Tensor tensor(const std::string& name);

 private:
  Json read_json(const std::string& name) const;
  std::string entry_of(const std::string& name) const;
  const Json& meta_of(const std::string& name) const;

  std::shared_ptr<const InputFile> file_;
  pytorch::ZipArchive zip_;
  Json program_;
  Json weights_;
  Json constants_;
  /// By the name of the entry.
  std::map<std::string, c10::Storage> storages_;
  /// By that and the tensor's layout in it.
  std::map<std::string, at::Tensor> tensors_;
  /// By offset.
  std::map<std::uint64_t, Checksum> checksums_;
};

/// Whether it is such a file, of any version.
bool is_exported_program(const InputFile& file);

}  // namespace muster::core::graph
