#include <muster/world.h>

#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/fail.h"
#include "base/network.h"
#include "base/secret_file.h"
#include "base/table.h"
#include "base/text.h"
#include "core/comm/mpi/mpi_transport.h"
#include "core/text.h"
#include "runtime/ranks/job.h"

namespace muster {
namespace {

Settings parse_world_settings(const WorldSettings& given) {
  Settings settings{.cpu_allocator_cache = false, .cpu_matmul = CpuMatmul::kLibtorch};
  for (const auto& [key, text] : given) {
    const Setting* setting = find_setting(lower_snake(key));
    if (setting == nullptr) {
      std::vector<std::string> names;
      for (const Setting& known : setting_table()) names.push_back(known.name);
      fail("there is no setting '{:.200}'; the nearest is '{}'", key, nearest(key, names).name);
    }
    setting->assign(settings, text, setting->name);
  }
  // Only a launcher acts on these.
  for (const char* name :
       {"num_processes", "gpu_ids", "num_cpu_threads_per_process", "enable_cpu_affinity",
        "max_restarts", "log_dir", "num_machines", "machine_rank", "main_process_ip",
        "main_process_port", "mpirun_hostfile", "rdzv_dir", "heartbeat_timeout"}) {
    if (setting_named(name).is_default(settings)) continue;
    fail("'{}' is a setting of muster launch, and has no effect on a World; leave it out", name);
  }
  return settings;
}

void require_place(int rank, int size, const char* kind) {
  if (size >= 1 && size <= kMaxProcesses && rank >= 0 && rank < size) return;
  fail("a World cannot have {}rank {} of {}; ranks count from 0, and there may be {}", kind, rank,
       size, kMaxProcesses);
}

std::shared_ptr<detail::Job> join_for_a_while(Settings settings, core::Membership membership) {
  return {&detail::Job::join(std::move(settings), std::move(membership)),
          [](detail::Job* job) { job->close(); }};
}

/// Collective. `reservation` gets a socket that holds the port.
core::Membership place_through(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                               Seconds timeout, Descriptor& reservation) {
  // So that the store can serve one world after another.
  const std::int64_t turn = store->add(fmt::format("muster/turns/{}/{}", size, rank), 1);
  const auto own =
      c10::make_intrusive<c10d::PrefixStore>(fmt::format("muster/{}/{}", size, turn), store);
  const auto await = [&](const std::string& key) {
    own->wait({key}, std::chrono::ceil<std::chrono::milliseconds>(timeout));
    return std::istringstream(own->get_to_str(key));
  };
  const std::string machine = "machine/" + host_name();
  const std::string number = fmt::format("{} ", rank);
  own->append(machine, {number.begin(), number.end()});
  if (own->add("listed", 1) == size) own->set("complete", "1");
  await("complete");

  core::Membership place{.rank = rank, .size = size, .local_size = 0};
  std::istringstream neighbours = await(machine);
  for (int other = 0; neighbours >> other; ++place.local_size) place.local_rank += other < rank;
  if (rank == 0) {
    reservation = Address::resolve(kLoopback, 0).bind();
    own->set("address", fmt::format("{} {} {}", place.local_size == size ? kLoopback : host_name(),
                                    Address::local_end(reservation).port(),
                                    Secret::random().derive("a name").text()));
  }
  await("address") >> place.host >> place.port >> place.run_id;
  return place;
}

}  // namespace

World World::from_launcher() {
  return World({std::shared_ptr<void>(), &detail::Job::of_this_process()});
}

World World::alone(const WorldSettings& settings) { return from_address({}, settings); }

World World::from_address(const WorldAddress& address, const WorldSettings& settings) {
  Settings parsed = parse_world_settings(settings);
  require_place(address.rank, address.size, "");
  if (address.size == 1) return World(join_for_a_while(std::move(parsed), {}));
  if (address.port < 1 || address.port > 65535) {
    fail("a World of {} ranks needs a port from 1 to 65535, and not {}", address.size,
         address.port);
  }
  const bool is_one_machine = address.local_size == 0;
  core::Membership place{.rank = address.rank,
                         .size = address.size,
                         .local_rank = is_one_machine ? address.rank : address.local_rank,
                         .local_size = is_one_machine ? address.size : address.local_size,
                         .host = address.host,
                         .port = address.port};
  require_place(place.local_rank, place.local_size, "local ");
  place.secret = address.secret.empty()
                     ? load_secret(parsed.secret_file, place.local_size == place.size)
                     : Secret(address.secret);
  return World(join_for_a_while(std::move(parsed), std::move(place)));
}

World World::from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        const WorldSettings& settings) {
  Settings parsed = parse_world_settings(settings);
  require_place(rank, size, "");
  if (!store) fail("World::from_store() was given no store");
  if (size == 1) return alone(settings);
  Descriptor reservation;
  core::Membership place;
  try {
    place = place_through(store, rank, size, Seconds(parsed.timeout_seconds), reservation);
  } catch (const c10::Error& error) {
    fail("rank {} could not find all {} ranks in the store; each must call World::from_store(): {}",
         rank, size, core::plain_message(error));
  }
  // Anyone may be able to read the store, so no secret goes through it.
  place.secret = load_secret(parsed.secret_file, place.local_size == size);
  return World(join_for_a_while(std::move(parsed), std::move(place)));
}

World World::from_mpi(int communicator, const WorldSettings& settings) {
  Settings parsed = parse_world_settings(settings);
  Descriptor reservation;
  return World(join_for_a_while(std::move(parsed), core::membership_in(communicator, reservation)));
}

}  // namespace muster
