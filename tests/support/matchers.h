#pragma once

#include <gmock/gmock.h>
#include <muster/error.h>

namespace muster::test {

/// Matches text that holds all of the parts.
template <typename... Parts>
auto mentions(const Parts&... parts) {
  return testing::AllOf(testing::HasSubstr(parts)...);
}

/// Matches a function that throws a `muster::Error` which holds all of the parts.
template <typename... Parts>
auto fails_with(const Parts&... parts) {
  return testing::ThrowsMessage<Error>(mentions(parts...));
}

}  // namespace muster::test
