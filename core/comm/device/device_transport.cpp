#include "core/comm/device/device_transport.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "core/comm/device/host_reducer.h"
#include "core/comm/device/launch.h"
#include "core/comm/device/watchdog.h"
#include "core/comm/waiting.h"
#include "core/text.h"

namespace muster::core {
namespace {

using device::WorkItem;

class DeviceTransport final : public Transport {
 public:
  DeviceTransport(c10::Device device, const Membership& membership,
                  device::MakeBackend make_backend, std::unique_ptr<Rendezvous> rendezvous,
                  Seconds timeout)
      : Transport(membership.rank, membership.size, device),
        timeout_(timeout),
        rendezvous_(std::move(rendezvous)),
        backends_(*rendezvous_, std::move(make_backend)),
        streams_(device.type()),
        sequence_(*rendezvous_, membership.rank),
        hosts_(*rendezvous_) {
    watchdog_.emplace(backends_, device, *rendezvous_, membership.rank, timeout);
    worker_->start([device] { device::move_this_thread_to(device); });
  }

  Work start(const Members& members, Collective op) override {
    const auto item = enqueue(members, op);
    if (op.is_between_hosts) {
      return Work([this, item, data = op.data] { take_hosts_result(*item, data); });
    }
    if (!op.data.defined() || !op.data.is_cpu()) return Work([this, item] { join(*item); });
    return Work([this, item, op = std::move(op)] { bring_back(*item, op); });
  }

  // The host waits too, so that the caller never reads what an aborted collective has left.
  void run(const Members& members, Collective op) override {
    const Traced traced(Activity::kWaiting, kWaitingName);
    const auto item = enqueue(members, op);
    op.is_between_hosts ? take_hosts_result(*item, op.data) : bring_back(*item, op);
  }

  void leave() override {
    if (!watchdog_ || watchdog_->has_thrown()) return;
    for (const auto& [name, lane] : lanes_) {
      if (const auto last = lane.last.lock()) wait_until([&] { return last->is_complete(); });
    }
    watchdog_->throw_if_failed();
    watchdog_.reset();
    // This thread's own thread-local state is gone by now.
    std::future<void> ended = std::async(std::launch::async, [this] {
      device::move_this_thread_to(device());
      sequence_.leave(calls_);
      backends_.shut_down();
      keep_store_for_others();
    });
    // It is no failure: another rank may have long work of its own left.
    if (ended.wait_for(timeout_) != std::future_status::ready) {
      warn(fmt::format("rank {} has ended, and waits for the others to end too", world().rank()));
    }
    ended.get();
  }

 private:
  void disconnect(bool after_error) override {
    const auto free_the_rest = c10::make_scope_exit([this] {
      // The worker may be stuck after an error, so then it stays, and so does what it uses.
      if (watchdog_) watchdog_->abort_and_stop();
      if (!watchdog_) worker_.reset();
      rendezvous_->stop_serving();
    });
    if (!after_error) leave();
  }

  /// What one group has for itself.
  struct Lane {
    c10::Stream stream;
    device::CallHistory history{};
    std::weak_ptr<WorkItem> last{};
  };

  Lane& lane_of(const Members& members) {
    if (const auto found = lanes_.find(members.name); found != lanes_.end()) return found->second;
    const c10::Stream stream = streams_.getStreamFromGlobalPool(device(), /*isHighPriority=*/true);
    return lanes_.emplace(members.name, Lane{stream}).first->second;
  }

  /// Rank 0 serves the store, which groups without it may still need.
  void keep_store_for_others() {
    if (world().rank() != 0 || world().size() <= 2) return;
    for (Deadline deadline(timeout_);
         sequence_.count_left() < world().size() && !deadline.has_run_out();) {
      deadline.nap(std::chrono::milliseconds(20));
    }
  }

  std::shared_ptr<WorkItem> enqueue(const Members& members, const Collective& op) {
    watchdog_->throw_if_failed();
    Lane& lane = lane_of(members);
    ++calls_[members.name];
    device::Call call{.members = &members, .description = members.describe(op), .counts = calls_};
    call.match = lane.history.add(call.description);
    const c10::DeviceType type = device().type();
    const auto item =
        std::make_shared<WorkItem>(std::move(call), op, c10::Event(type), c10::Event(type));
    if (op.is_between_hosts) {
      // After an error, the caller's memory may be gone before the worker has noticed.
      item->op.data = op.data.clone();
    } else {
      for (at::Tensor* tensor : {&item->op.data, &item->op.result}) {
        if (tensor->defined() && tensor->is_cpu()) *tensor = tensor->to(device());
      }
      item->ready.record(streams_.getStream(device()));
    }
    const std::shared_ptr<WorkItem> previous = op.follows_previous ? last_.lock() : nullptr;
    last_ = lane.last = item;
    watchdog_->watch(item);
    worker_->start(
        [this, item, previous, stream = lane.stream] { launch(*item, previous.get(), stream); });
    return item;
  }

  /// `previous` may be null.
  void launch(WorkItem& item, const WorkItem* previous, c10::Stream stream) {
    try {
      // The tensors may be inference tensors, which only this mode can write to.
      const c10::InferenceMode any_tensor;
      const c10::StreamGuard on_side_stream(stream);
      const Traced traced(Activity::kCommunication, item.op.tag);
      meet_in_store(item);
      item.ready.block(stream);
      if (previous != nullptr) previous->done.block(stream);
      device::launch(backends_.of(*item.call.members), device(),
                     item.op.is_between_hosts ? Collective() : item.op);
      item.done.record(stream);
      item.is_launched = true;
    } catch (...) {
      watchdog_->raise(std::current_exception());
      throw;
    }
  }

  void meet_in_store(const WorkItem& item) {
    try {
      const auto poll = [&] { watchdog_->pass_on_failure(); };
      sequence_.enter(item.call, poll);
      if (item.op.is_between_hosts) hosts_.all_reduce(*item.call.members, item.op, poll);
    } catch (const c10::Error&) {
      fail_peer_ended(0, world().rank(), item.call.description);
    }
  }

  void take_hosts_result(const WorkItem& item, const at::Tensor& data) {
    wait_until([&] { return item.is_launched.load(); });
    data.copy_(item.op.data);
  }

  /// Makes the caller's stream wait for the work item.
  void join(WorkItem& item) {
    wait_until([&] { return item.is_launched.load(); });
    item.done.block(streams_.getStream(device()));
    item.op = {};
  }

  /// Makes the host wait too, and fills those tensors of `op` that are on the CPU.
  void bring_back(WorkItem& item, const Collective& op) {
    wait_until([&] { return item.is_complete(); });
    const bool scatters = op.result.defined();
    const at::Tensor landed = scatters ? item.op.result : item.op.data;
    join(item);
    const at::Tensor& target = scatters ? op.result : op.data;
    if (target.defined() && target.is_cpu()) target.copy_(landed);
  }

  /// It polls, because a wait inside the driver could not be ended by an error.
  void wait_until(const std::function<bool()>& condition) {
    for (Deadline watchdogs_job(Seconds::max()); !condition() && !watchdogs_job.has_run_out();
         watchdogs_job.nap(std::chrono::microseconds(200))) {
      watchdog_->throw_if_failed();
    }
    watchdog_->throw_if_failed();
  }

  Seconds timeout_;
  std::unique_ptr<Rendezvous> rendezvous_;
  device::Backends backends_;
  c10::impl::VirtualGuardImpl streams_;

  device::SequenceCheck sequence_;
  device::HostReducer hosts_;
  std::map<std::string, Lane> lanes_;
  device::CallCounts calls_;
  std::weak_ptr<WorkItem> last_;
  std::optional<device::Watchdog> watchdog_;
  std::optional<Worker> worker_{std::in_place};
};

}  // namespace

std::unique_ptr<Transport> make_device_transport(c10::Device device, const Membership& membership,
                                                 device::MakeBackend make_backend,
                                                 std::unique_ptr<Rendezvous> rendezvous,
                                                 Seconds timeout) {
  auto transport = std::make_unique<DeviceTransport>(device, membership, std::move(make_backend),
                                                     std::move(rendezvous), timeout);
  try {
    transport->world().run(barrier("connecting the devices"));
  } catch (...) {
    // Its threads may be stuck in the back end, so destroying it could hang.
    [[maybe_unused]] const Transport* abandoned = transport.release();
    throw;
  }
  return transport;
}

}  // namespace muster::core
