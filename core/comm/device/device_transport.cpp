#include "core/comm/device/device_transport.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/comm/device/host_reducer.h"
#include "core/comm/device/launch.h"
#include "core/comm/device/watchdog.h"
#include "core/comm/waiting.h"
#include "core/text.h"

namespace muster::core {
namespace {

using device::Flight;

class DeviceTransport final : public ProcessGroup {
 public:
  DeviceTransport(c10::Device device, const Membership& membership,
                  device::MakeBackend make_backend, std::unique_ptr<Rendezvous> rendezvous,
                  Seconds timeout)
      : ProcessGroup(membership.rank, membership.size, device),
        timeout_(timeout),
        rendezvous_(std::move(rendezvous)),
        backends_(*rendezvous_, rank(), size(), std::move(make_backend)),
        streams_(device.type()),
        side_stream_(streams_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)),
        ledger_(*rendezvous_, rank(), size()),
        hosts_(*rendezvous_, rank(), size()) {
    watchdog_.emplace(backends_, device, *rendezvous_, timeout);
    worker_.start([device] { device::move_this_thread_to(device); });
  }

  Work start(Collective op) override {
    check(op);
    const auto flight = take_off(op);
    if (op.is_between_hosts) {
      return Work([this, flight, data = op.data] { take_hosts_result(*flight, data); });
    }
    if (!op.data.defined() || !op.data.is_cpu()) return Work([this, flight] { join(*flight); });
    return Work([this, flight, op = std::move(op)] { bring_back(*flight, op); });
  }

  // The host waits too, so that the caller never reads what an aborted collective has left.
  void run(Collective op) override {
    check(op);
    const Traced traced(Activity::kWaiting, kWaitingName);
    const auto flight = take_off(op);
    op.is_between_hosts ? take_hosts_result(*flight, op.data) : bring_back(*flight, op);
  }

  void leave() override {
    if (!watchdog_ || watchdog_->has_thrown()) return;
    if (const auto last = last_.lock()) wait_until([&] { return last->has_landed(); });
    watchdog_->throw_if_failed();
    watchdog_.reset();
    // This thread's own thread-local state is gone by now.
    std::future<void> ended = std::async(std::launch::async, [this] {
      device::move_this_thread_to(device());
      ledger_.leave(calls_);
      backends_.shut_down();
    });
    // It is no failure: another rank may have long work of its own left.
    if (ended.wait_for(timeout_) != std::future_status::ready) {
      notice(fmt::format("rank {} has ended, and waits for the others to end too", rank()));
    }
    ended.get();
  }

 private:
  std::shared_ptr<Flight> take_off(const Collective& op) {
    watchdog_->throw_if_failed();
    const c10::DeviceType type = device().type();
    const auto flight =
        std::make_shared<Flight>(++calls_, op.describe(), op, c10::Event(type), c10::Event(type));
    if (op.is_between_hosts) {
      // After an error, the caller's memory may be gone before the worker has noticed.
      flight->op.data = op.data.clone();
    } else {
      for (at::Tensor* tensor : {&flight->op.data, &flight->op.result}) {
        if (tensor->defined() && tensor->is_cpu()) *tensor = tensor->to(device());
      }
      flight->ready.record(streams_.getStream(device()));
    }
    last_ = flight;
    watchdog_->watch(flight);
    worker_.start([this, flight] { launch(*flight); });
    return flight;
  }

  void launch(Flight& flight) {
    try {
      // The tensors may be inference tensors, which only this mode can write to.
      const c10::InferenceMode any_tensor;
      const c10::StreamGuard on_side_stream(side_stream_);
      const Traced traced(Activity::kCommunication, flight.op.purpose);
      meet_in_store(flight);
      flight.ready.block(side_stream_);
      device::launch(backends_, device(), flight.op.is_between_hosts ? Collective() : flight.op);
      flight.done.record(side_stream_);
      flight.is_launched = true;
    } catch (...) {
      watchdog_->raise(std::current_exception());
      throw;
    }
  }

  void meet_in_store(const Flight& flight) {
    try {
      ledger_.enter(flight.number, flight.description);
      if (flight.op.is_between_hosts) {
        hosts_.all_reduce(flight.op, [&] { watchdog_->pass_on_failure(); });
      }
    } catch (const c10::Error&) {
      fail_peer_ended(0, rank(), flight.description);
    }
  }

  void take_hosts_result(const Flight& flight, const at::Tensor& data) {
    wait_until([&] { return flight.is_launched.load(); });
    data.copy_(flight.op.data);
  }

  /// Makes the caller's stream wait for the flight.
  void join(Flight& flight) {
    wait_until([&] { return flight.is_launched.load(); });
    flight.done.block(streams_.getStream(device()));
    flight.op = {};
  }

  /// Makes the host wait too, and fills those tensors of `op` that are on the CPU.
  void bring_back(Flight& flight, const Collective& op) {
    wait_until([&] { return flight.has_landed(); });
    const bool scatters = op.result.defined();
    const at::Tensor landed = scatters ? flight.op.result : flight.op.data;
    join(flight);
    const at::Tensor& target = scatters ? op.result : op.data;
    if (target.defined() && target.is_cpu()) target.copy_(landed);
  }

  /// It polls, because a wait inside the driver could not be ended by an error.
  void wait_until(const std::function<bool()>& condition) {
    for (Patience watchdogs_job(Seconds::max()); !condition() && !watchdogs_job.has_run_out();
         watchdogs_job.nap(std::chrono::microseconds(200))) {
      watchdog_->throw_if_failed();
    }
    watchdog_->throw_if_failed();
  }

  Seconds timeout_;
  std::unique_ptr<Rendezvous> rendezvous_;
  device::Backends backends_;
  c10::impl::VirtualGuardImpl streams_;
  c10::Stream side_stream_;
  device::Ledger ledger_;
  device::HostReducer hosts_;
  std::uint64_t calls_ = 0;
  std::weak_ptr<Flight> last_;
  std::optional<device::Watchdog> watchdog_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<ProcessGroup> make_device_transport(c10::Device device,
                                                    const Membership& membership,
                                                    device::MakeBackend make_backend,
                                                    std::unique_ptr<Rendezvous> rendezvous,
                                                    Seconds timeout) {
  auto process_group = std::make_unique<DeviceTransport>(
      device, membership, std::move(make_backend), std::move(rendezvous), timeout);
  try {
    process_group->run(barrier("connecting the devices"));
  } catch (...) {
    // Its threads may be stuck in the back end, so destroying it could hang.
    [[maybe_unused]] const ProcessGroup* abandoned = process_group.release();
    throw;
  }
  return process_group;
}

}  // namespace muster::core
