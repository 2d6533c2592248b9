#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <exception>
#include <string>
#include <string_view>

// How things are written in messages.
namespace muster::core {

/// As in `[768, 3072]`.
std::string shape_text(c10::IntArrayRef sizes);
/// As in `float32`.
std::string dtype_text(c10::ScalarType dtype);
/// The message without the stack dump that LibTorch appends to its own.
std::string plain_message(const std::exception& error);

/// Tells the user of something that is no error, but that they should not learn by surprise.
void warn(std::string_view message);

}  // namespace muster::core
