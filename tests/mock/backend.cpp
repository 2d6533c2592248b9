#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/comm/device/device_transport.h"
#include "core/comm/shm/shm_transport.h"
#include "muster/error.h"
#include "tests/mock/counts.h"
#include "tests/mock/device.h"

namespace muster::test::mock {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// Takes only what NCCL takes, and moves it through shared memory.
class Backend final : public c10d::Backend {
 public:
  explicit Backend(std::unique_ptr<core::Transport> host)
      : c10d::Backend(host->world().rank(), host->world().size()), host_(std::move(host)) {}

  WorkPointer broadcast(std::vector<at::Tensor>& tensors,
                        const c10d::BroadcastOptions& options) override {
    const int source = static_cast<int>(options.rootRank);
    count_collective(tensors.at(0).nbytes());
    return run(core::broadcast(kTag, accept(tensors.at(0), source != rank_), source), options);
  }
  WorkPointer allreduce(std::vector<at::Tensor>& tensors,
                        const c10d::AllreduceOptions& options) override {
    const at::Tensor data = accept(tensors.at(0), true);
    count_collective(2 * others_share(data));
    if (is_half(data)) {
      data.copy_(sum_of_halves(data, options));
      return nullptr;
    }
    return run(core::all_reduce(kTag, data, reduction_of(options)), options);
  }
  WorkPointer _allgather_base(at::Tensor& all, at::Tensor& own,
                              const c10d::AllgatherOptions& options) override {
    const at::Tensor rows = accept(all, true).view({size_, own.numel()});
    rows[rank_].copy_(accept(own, false).clone());
    count_collective(others_share(all));
    return run(core::all_gather(kTag, rows), options);
  }
  WorkPointer _reduce_scatter_base(at::Tensor& part, at::Tensor& all,
                                   const c10d::ReduceScatterOptions& options) override {
    count_collective(others_share(all));
    if (is_half(all)) {
      accept(part, true).copy_(sum_of_halves(accept(all, false), options).view({size_, -1})[rank_]);
      return nullptr;
    }
    return run(
        core::reduce_scatter(kTag, accept(all, false), accept(part, true), reduction_of(options)),
        options);
  }

  WorkPointer alltoall_base(at::Tensor& result, at::Tensor& data,
                            std::vector<std::int64_t>& received, std::vector<std::int64_t>& sent,
                            const c10d::AllToAllOptions& options) override {
    const at::Tensor counts = at::tensor(sent).repeat({size_, 1});
    run(core::all_gather(kTag, counts), options);
    TORCH_CHECK(counts.select(1, rank_).equal(at::tensor(received)), "the counts do not match");
    count_collective(data.nbytes() - sent.at(rank_));
    const auto* first = counts.const_data_ptr<std::int64_t>();
    return run(core::all_to_all(kTag, accept(data, false), accept(result, true),
                                {first, first + counts.numel()}),
               options);
  }

  void abort() override {
    if (std::getenv("MOCK_ABORT_HANGS") != nullptr) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

 private:
  static constexpr const char* kTag = "the mock device's call";

  static at::Tensor accept(const at::Tensor& tensor, bool is_written) {
    static const std::set types = {at::kByte, at::kChar,     at::kInt,   at::kLong,
                                   at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
    TORCH_CHECK(tensor.device() == kDevice && tensor.is_contiguous() &&
                    types.contains(tensor.scalar_type()),
                "the back end was given a ", tensor.toString());
    return on_host(tensor, is_written);
  }

  static bool is_half(const at::Tensor& tensor) {
    return at::isReducedFloatingType(tensor.scalar_type());
  }

  std::size_t others_share(const at::Tensor& tensor) const {
    const auto ranks = static_cast<std::size_t>(size_);
    return tensor.nbytes() * (ranks - 1) / ranks;
  }

  /// NCCL rounds each partial sum to the type.
  at::Tensor sum_of_halves(const at::Tensor& own, const auto& options) {
    TORCH_CHECK(reduction_of(options) == Reduction::kSum, "halves can only be added");
    const at::Tensor rows = own.expand({size_, own.numel()}).clone(at::MemoryFormat::Contiguous);
    run(core::all_gather(kTag, rows), options);
    for (int rank = 1; rank < size_; ++rank) rows[0].add_(rows[rank]);
    return rows[0];
  }

  static Reduction reduction_of(const auto& options) {
    using Op = c10d::ReduceOp;
    // NCCL has AVG too, but some versions get it wrong.
    static const std::map<Op::RedOpType, Reduction> known = {
        {Op::SUM, Reduction::kSum}, {Op::MIN, Reduction::kMin}, {Op::MAX, Reduction::kMax}};
    return known.at(options.reduceOp);
  }

  WorkPointer run(core::Collective op, const auto& options) {
    TORCH_CHECK(!options.asyncOp, "the call must be on the current stream");
    try {
      host_->world().run(std::move(op));
    } catch (const Error&) {
      // NCCL would not notice that a rank is gone or disagrees. That is for Muster to do.
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
    return nullptr;
  }

  std::unique_ptr<core::Transport> host_;
};

}  // namespace

std::unique_ptr<core::Transport> connect(const Settings& settings,
                                         const core::Membership& membership) {
  register_devices();
  if (membership.size == 1) return core::make_local_transport(kDevice);
  const Seconds timeout(settings.timeout_seconds);
  const auto nothing = [](const auto& /*cards*/) { return std::vector<std::string>(); };
  auto rendezvous = std::make_unique<core::Rendezvous>(membership, "mock", "", nothing, timeout);
  const auto make_backend = [=](const core::Rendezvous& meeting, const std::string& name, int rank,
                                int size) -> c10::intrusive_ptr<c10d::Backend> {
    core::Membership guest = membership;
    guest.rank = rank;
    guest.size = size;
    // As NCCL's ranks do, they learn from the store where their first one listens.
    const auto store = meeting.open_part(name);
    const Descriptor held = rank == 0 ? Address::resolve(kLoopback, 0).bind() : Descriptor();
    if (held) store->set("port", std::to_string(Address::local_end(held).port()));
    guest.host = kLoopback;
    guest.port = std::stoi(store->get_to_str("port"));
    guest.launcher_serves_store = false;
    guest.run_id += "/" + name;
    return c10::make_intrusive<Backend>(core::make_shm_transport(guest, timeout));
  };
  return core::make_device_transport(kDevice, membership, make_backend, std::move(rendezvous),
                                     timeout);
}

}  // namespace muster::test::mock
