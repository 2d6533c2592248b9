#include "base/text.h"
#include "runtime/c/boundary.h"
#include "runtime/c/handles.h"

namespace muster::c {
namespace {

WorldSettings settings_in(const char* lines) {
  WorldSettings settings;
  for (const std::string& line : split(lines != nullptr ? lines : "", '\n')) {
    const std::size_t sign = line.find('=');
    if (sign == std::string::npos) fail("expected key = value in `settings`, not '{:.200}'", line);
    std::string_view value = trimmed(std::string_view(line).substr(sign + 1));
    if (value.size() > 1 && value.starts_with('"') && value.ends_with('"')) {
      value = value.substr(1, value.size() - 2);
    }
    settings[std::string(trimmed(std::string_view(line).substr(0, sign)))] = value;
  }
  return settings;
}

MusterStatus create(const char* function, MusterAccelerator** accelerator,
                    const std::function<World()>& make_world) {
  return guarded(function, [&] {
    required(accelerator, "accelerator") = nullptr;
    *accelerator = new MusterAccelerator{{}, {}, Accelerator(make_world())};
  });
}

}  // namespace
}  // namespace muster::c

MusterStatus muster_create(MusterAccelerator** accelerator) {
  return muster::c::create(__func__, accelerator, &muster::World::from_launcher);
}

MusterStatus muster_create_at(int rank, int size, int port, const char* settings,
                              MusterAccelerator** accelerator) {
  return muster::c::create(__func__, accelerator, [&] {
    return muster::World::from_address({.rank = rank, .size = size, .port = port},
                                       muster::c::settings_in(settings));
  });
}

MusterStatus muster_create_from_mpi(int communicator, const char* settings,
                                    MusterAccelerator** accelerator) {
  return muster::c::create(__func__, accelerator, [&] {
    return muster::World::from_mpi(communicator, muster::c::settings_in(settings));
  });
}

void muster_destroy(MusterAccelerator* accelerator) { delete accelerator; }

MusterStatus muster_save_state(MusterAccelerator* accelerator, const char* folder) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(accelerator, "accelerator").accelerator.save_state(text_of(folder, "folder"));
  });
}

MusterStatus muster_load_state(MusterAccelerator* accelerator, const char* folder, int64_t* step) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(step, "step") = -1;
    const auto loaded = required(accelerator, "accelerator")
                            .accelerator.load_state_if_any(text_of(folder, "folder"));
    if (loaded) *step = static_cast<std::int64_t>(*loaded);
  });
}
