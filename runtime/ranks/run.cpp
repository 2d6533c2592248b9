#include <muster/run.h>

#include <cstdio>
#include <new>

#include "base/error_channel.h"
#include "base/text.h"
#include "core/text.h"

namespace muster {
namespace {

int report(const std::string& message) {
  std::fflush(nullptr);
  const std::string shown = printable_message(message);
  if (!error_channel::send(shown)) std::fprintf(stderr, "error: %s\n", shown.c_str());
  return 1;
}

}  // namespace

int run(const std::function<void()>& body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return report("out of host memory");
  } catch (const std::exception& error) {
    return report(core::plain_message(error));
  } catch (...) {
    return report("something other than a std::exception was thrown");
  }
}

}  // namespace muster
