#include "apps/inspect/self_test.h"

#include <fmt/format.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>
#include <iostream>

#include "apps/inspect/self_test_model.h"
#include "base/fail.h"
#include "base/network.h"
#include "base/table.h"
#include "core/comm/agreement.h"
#include "runtime/ranks/job.h"

namespace muster::inspect {
namespace {

struct Result {
  std::string text;
  bool is_right = true;
};

/// Checks each kind of collective and times it. The sums are exact in float32 up to 5000 ranks.
class Collectives {
 public:
  explicit Collectives(core::ProcessGroup& process_group)
      : process_group_(process_group),
        ranks_(process_group.size()),
        rank_(process_group.rank()),
        part_(kMib * (1 << 20) / static_cast<std::int64_t>(sizeof(float)) / ranks_),
        data_(process_group.allocate(part_ * ranks_, at::kFloat)),
        // It differs from part to part, so that one in the wrong place shows.
        pattern_(at::arange(data_.numel(), data_.options()).remainder_(251)) {}

  static constexpr std::int64_t kMib = 16;
  static constexpr std::array kNames = {"all-reduce", "reduce-scatter", "all-gather", "broadcast"};

  std::vector<Result> check() {
    const std::string tag = "the self-test";
    const at::Tensor sum = (pattern_ * ranks_) + (ranks_ * (ranks_ - 1) / 2);
    const at::Tensor reduced = at::empty({part_}, data_.options());
    const at::Tensor owners = at::arange(ranks_, data_.options()).repeat_interleave(part_);
    const auto last = static_cast<int>(ranks_ - 1);
    return {measure(core::all_reduce(tag, data_, Reduction::kSum), data_, sum),
            measure(core::reduce_scatter(tag, data_, reduced, Reduction::kSum), reduced,
                    sum.narrow(0, rank_ * part_, part_)),
            measure(core::all_gather(tag, data_), data_, pattern_ + owners),
            measure(core::broadcast(tag, data_, last), data_, pattern_ + last)};
  }

 private:
  Result measure(const core::Collective& op, const at::Tensor& result, const at::Tensor& expected) {
    constexpr int kRounds = 5;
    std::vector<double> seconds;
    bool is_right = true;
    for (int round = 0; round < kRounds; ++round) {
      data_.copy_(pattern_ + rank_);
      wait_for_device();
      process_group_.run(core::barrier("timing a collective"));
      const auto start = std::chrono::steady_clock::now();
      process_group_.run(op);
      wait_for_device();
      seconds.push_back(Seconds(std::chrono::steady_clock::now() - start).count());
      is_right &= result.equal(expected);
    }
    if (!is_right) return {"WRONG", false};
    if (ranks_ == 1) return {"ok"};
    std::ranges::sort(seconds);
    const double gigabytes = static_cast<double>(data_.nbytes()) / 1e9;
    return {fmt::format("{:.2f} GB/s", gigabytes / seconds[kRounds / 2])};
  }

  void wait_for_device() const { data_[0].item(); }

  core::ProcessGroup& process_group_;
  std::int64_t ranks_;
  std::int64_t rank_;
  std::int64_t part_;
  at::Tensor data_;
  at::Tensor pattern_;
};

constexpr std::int64_t kWidth = 192;
constexpr std::int64_t kRowsPerRank = 4;
constexpr std::int64_t kSteps = 4;

struct Block : torch::nn::Module {
  Block() : Module(kBlockClass) {}
  at::Tensor forward(const at::Tensor& x) { return x + down(torch::tanh(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, kWidth + 1));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(kWidth + 1, kWidth));
};

struct Net : torch::nn::Module {
  Net() {
    for (int i = 0; i < 3; ++i) blocks->push_back(std::make_shared<Block>());
  }

  /// Small, so that fp16's first loss scale overflows nothing and no step is skipped.
  at::Tensor loss(const at::Tensor& batch, bool is_plain = false) {
    at::Tensor x = batch;
    for (std::size_t i = 0; i < blocks->size(); ++i) {
      const std::shared_ptr<Block> block = blocks->ptr<Block>(i);
      x = is_plain ? block->forward(x) : maybe_checkpoint(block, x);
    }
    return torch::mse_loss(head(x).to(at::kFloat), batch.narrow(1, 0, 3)) / 64;
  }

  at::Tensor weights() const {
    std::vector<at::Tensor> flat;
    for (const at::Tensor& parameter : parameters()) {
      flat.push_back(parameter.detach().flatten().to(at::kCPU, at::kDouble));
    }
    return at::cat(flat);
  }

  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Linear head = register_module(kHeadPath, torch::nn::Linear(kWidth, 3));
};

std::shared_ptr<Net> seeded_net(std::uint64_t seed) {
  torch::manual_seed(seed);
  return std::make_shared<Net>();
}

/// Plain LibTorch in float32, on all of each step's rows at once.
struct Reference {
  double rate = 0;
  at::Tensor before;
  at::Tensor after;

  Reference(const at::Tensor& batches, double clipping) {
    constexpr double kNeverReached = 1e6;
    const double limit = clipping > 0 ? std::min(clipping, kNeverReached) : kNeverReached;
    const auto net = seeded_net(0);
    before = net->weights();
    for (std::int64_t step = 0; step < kSteps; ++step) {
      net->zero_grad();
      net->loss(batches[step].flatten(0, 1), /*is_plain=*/true).backward();
      const double norm = torch::nn::utils::clip_grad_norm_(net->parameters(), limit);
      // However hard the gradients are clipped, the steps must stand out from rounding.
      if (step == 0) rate = 0.05 / std::min(norm, limit);
      torch::optim::SGD(net->parameters(), rate).step();
    }
    after = net->weights();
  }
};

Result check_training(Accelerator& accelerator, const Settings& settings) {
  const ProcessGroup readers = accelerator.data_parallel_group();
  torch::manual_seed(1);
  const int window = settings.gradient_accumulation_steps;
  const at::Tensor batches = torch::randn({kSteps, window, kRowsPerRank * readers.size(), kWidth});
  // First, because preparing a model switches mixed precision on.
  const Reference reference(batches, settings.gradient_clipping);

  // Only rank 0 starts with the reference's weights, so the others must be sent them.
  const auto net = seeded_net(static_cast<std::uint64_t>(accelerator.process_index()));
  torch::optim::SGD sgd(net->parameters(), reference.rate);
  Optimizer optimizer = accelerator.prepare(net, sgd);
  for (const at::Tensor& batch : batches.flatten(0, 1).unbind()) {
    const auto accumulating = accelerator.accumulate();
    const at::Tensor rows = batch.narrow(0, readers.rank() * kRowsPerRank, kRowsPerRank);
    accelerator.backward(net->loss(rows.to(accelerator.device())));
    optimizer.step();
    optimizer.zero_grad();
  }

  const auto whole = accelerator.full_weights(net);
  const auto error =
      ((net->weights() - reference.after).norm() / (reference.after - reference.before).norm())
          .item<double>();
  const bool is_half = settings.mixed_precision != Precision::kNo ||
                       settings.gradient_reduce_dtype == ReduceDtype::kFp16 ||
                       settings.gradient_reduce_dtype == ReduceDtype::kBf16;
  const bool is_right = error <= (is_half ? 5e-2 : 1e-4);
  return {fmt::format("{} {:.0e}", is_right ? "ok" : "WRONG", error), is_right};
}

std::string heading(const Settings& settings, int ranks) {
  const auto value = [&](const char* name) { return setting_named(name).print(settings); };
  std::string text = ranks == 1 ? "Testing 1 rank" : fmt::format("Testing {} ranks", ranks);
  if (settings.use_fsdp) text += ", FSDP with " + value("fsdp_sharding_strategy");
  if (!settings.use_fsdp && ranks > settings.tp_size) text += ", DDP";
  if (settings.tp_size > 1) text += ", tensor parallelism in groups of " + value("tp_size");
  if (settings.backend != Backend::kAuto) text += ", through " + value("backend");
  if (settings.mixed_precision != Precision::kNo) text += ", in " + value("mixed_precision");
  return text;
}

std::string table_row(const std::string& rank, const std::string& device,
                      const std::vector<Result>& results, const std::string& host) {
  std::string row = fmt::format("{:>4}  {:<7}", rank, device);
  for (const Result& result : results) row += fmt::format("{:>15}", result.text);
  return fmt::format("{}  {}\n", row, host);
}

}  // namespace

void run_self_test() {
  Accelerator accelerator;
  detail::Job& job = detail::Job::of_this_process();
  core::ProcessGroup& process_group = *job.world;
  const int ranks = accelerator.num_processes();
  if (accelerator.is_main_process()) {
    std::cout << heading(job.settings, ranks) << "\n\n" << std::flush;
  }

  std::vector<Result> results = Collectives(process_group).check();
  results.push_back(check_training(accelerator, job.settings));
  const std::string own = table_row(fmt::to_string(accelerator.process_index()),
                                    accelerator.device().str(), results, host_name());

  std::vector<Result> titles;
  titles.reserve(results.size());
  for (const char* name : Collectives::kNames) titles.push_back({name});
  titles.push_back({"training"});
  std::string table = table_row("rank", "device", titles, "host");
  for (int rank = 0; rank < ranks; ++rank) {
    table += core::broadcast_text(process_group, "reporting the self-test", own, rank);
  }
  if (accelerator.is_main_process()) {
    std::cout << fmt::format(
                     "{}\nSpeeds are for tensors of {} MiB. Training shows by what share {} steps "
                     "differ\nfrom those of one plain LibTorch process.\n",
                     table, Collectives::kMib, kSteps)
              << std::flush;
  }
  core::SharedFailure failure(process_group, "judging the self-test");
  failure.attempt([&] {
    if (std::ranges::all_of(results, &Result::is_right)) return;
    fail("the self-test found wrong results; report its table with the output of muster env");
  });
  failure.raise_if_any();
  if (accelerator.is_main_process()) std::cout << "All checks passed.\n";
}

}  // namespace muster::inspect
