#pragma once

#include <functional>

#include "core/io/pytorch/pickle.h"
#include "core/io/stored_tensor.h"

namespace muster::core::pytorch {

/// The memory of one or more tensors, as the pickle describes it.
struct Storage {
  /// Lives as long as the pickle.
  std::string_view key;
  c10::ScalarType dtype{};
  std::uint64_t bytes = 0;
  /// The part that is meant. It is the whole, except in files from before PyTorch 0.4.
  Extent view;

  /// Takes a value of the kind `kExternal`.
  static Storage described_by(const InputFile& file, const Value& external);
};

/// Tells where a storage lies in the file.
using LocateStorage = std::function<Extent(std::string_view key)>;

/// All tensors in the dict `root`, each checked to lie within its storage. The keys and positions
/// that lead to one in nested dicts and lists are joined with dots. Other values are passed over.
std::vector<StoredTensor> list_tensors(const std::shared_ptr<const InputFile>& file,
                                       const Value& root, const LocateStorage& locate);

}  // namespace muster::core::pytorch
