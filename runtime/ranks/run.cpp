#include <muster/run.h>

#include <c10/util/ScopeExit.h>
#include <atomic>
#include <cstdio>
#include <new>

#include "base/error_channel.h"
#include "base/text.h"
#include "core/text.h"
#include "runtime/ranks/takeover.h"

namespace muster {
namespace {

constexpr const char* kPlanHint = "; `muster plan` finds settings that fit";

std::atomic<int> running = 0;

int report(const std::string& message) {
  std::fflush(nullptr);
  const std::string shown = printable_message(message);
  if (!error_channel::send(shown)) std::fprintf(stderr, "error: %s\n", shown.c_str());
  return 1;
}

}  // namespace

bool detail::is_inside_run() { return running > 0; }

int run(const std::function<void()>& body) noexcept {
  ++running;
  const auto end = c10::make_scope_exit([] { --running; });
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return report(std::string("out of host memory") + kPlanHint);
  } catch (const c10::OutOfMemoryError& error) {
    const std::string message = core::plain_message(error);
    return report(message.ends_with(kPlanHint) ? message : message + kPlanHint);
  } catch (const std::exception& error) {
    return report(core::plain_message(error));
  } catch (...) {
    return report("something other than a std::exception was thrown");
  }
}

}  // namespace muster
