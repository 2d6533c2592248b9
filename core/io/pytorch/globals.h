#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string_view>

#include "base/file.h"

namespace muster::core::pytorch {

enum class Role : std::uint8_t {
  kOrderedDict,
  /// A module in an archive of LibTorch's or of TorchScript. It stands for the dict of its members.
  kModule,
  /// Makes a tensor of its storage's type from (storage, offset, shape, strides, ...).
  kTensor,
  /// The same, with the type as its seventh argument.
  kTensorWithDtype,
  /// Wraps the tensor that is its first argument.
  kWrapper,
  /// Takes (function, class, arguments, attributes), and wraps what the function makes.
  kTensorWithAttributes,
  kStorage,
  kDtype,
  /// Makes plain data that holds no weights.
  kOther,
};

/// What a Python class or function that a pickle names stands for. None is ever called.
struct Global {
  Role role = Role::kOther;
  /// Of a storage or a dtype.
  c10::ScalarType dtype{};
};

/// Throws unless the name, such as `torch.FloatStorage`, is on the allow-list.
Global look_up_global(const InputFile& file, std::string_view name);

}  // namespace muster::core::pytorch
