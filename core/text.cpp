#include "core/text.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iostream>

#include "base/abridged.h"
#include "base/text.h"

namespace muster::core {

std::string shape_text(c10::IntArrayRef sizes) {
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::string dtype_text(c10::ScalarType dtype) {
  if (c10::isQIntType(dtype)) return c10::toString(dtype);
  return std::string(c10::getDtypeNames(dtype).first);
}

std::string plain_message(const std::exception& error) {
  std::string_view message = error.what();
  // Cut by text, because the autograd engine and TorchScript rethrow it inside other exceptions.
  // The allocator's error has the frames with no heading.
  for (const char* start : {"\nException raised from ", "\nframe #0: "}) {
    message = message.substr(0, message.find(start));
  }
  return abridged(message);
}

void warn(std::string_view message) {
  std::cerr << fmt::format("muster: {}\n", printable_message(message));
}

}  // namespace muster::core
