#include "apps/inspect/self_test.h"

#include <fmt/format.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <unistd.h>

#include <chrono>
#include <climits>
#include <iostream>

namespace muster::inspect {
namespace {

using Settings = std::map<std::string, std::string>;

struct Result {
  std::string text;
  bool is_right = true;
};

/// Checks each kind of collective and times it. The sums are exact in float32 up to 5000 ranks.
class Collectives {
 public:
  Collectives(ProcessGroup group, c10::Device device)
      : group_(group),
        ranks_(group.size()),
        rank_(group.rank()),
        part_(kMib * (1 << 20) / static_cast<std::int64_t>(sizeof(float)) / ranks_),
        // It differs from part to part, so that one in the wrong place shows.
        pattern_(at::arange(part_ * ranks_, at::device(device).dtype(at::kFloat)).remainder_(251)),
        data_(pattern_ + rank_) {}

  static constexpr std::int64_t kMib = 16;
  static constexpr std::array kNames = {"all-reduce", "reduce-scatter", "all-gather", "broadcast"};

  std::vector<Result> check() {
    const at::Tensor sum = (pattern_ * ranks_) + (ranks_ * (ranks_ - 1) / 2);
    const at::Tensor owners = at::arange(ranks_, data_.options()).repeat_interleave(part_);
    const auto last = static_cast<int>(ranks_ - 1);
    return {measure([&] { return group_.all_reduce(data_); }, sum),
            measure([&] { return group_.reduce_scatter(data_); }, own_part(sum)),
            measure([&] { return group_.all_gather(own_part(data_)); }, pattern_ + owners),
            measure([&] { return group_.broadcast(data_, last); }, pattern_ + last)};
  }

 private:
  at::Tensor own_part(const at::Tensor& all) const { return all.narrow(0, rank_ * part_, part_); }

  Result measure(const std::function<at::Tensor()>& collective, const at::Tensor& expected) {
    constexpr int kRounds = 5;
    std::vector<std::chrono::duration<double>> times;
    bool is_right = true;
    for (int round = 0; round < kRounds; ++round) {
      group_.barrier();
      const auto start = std::chrono::steady_clock::now();
      const at::Tensor result = collective();
      result[0].item();  // It waits for the device.
      times.emplace_back(std::chrono::steady_clock::now() - start);
      is_right &= result.equal(expected);
    }
    if (!is_right) return {"WRONG", false};
    if (ranks_ == 1) return {"ok"};
    std::ranges::sort(times);
    const double gigabytes = static_cast<double>(data_.nbytes()) / 1e9;
    return {fmt::format("{:.2f} GB/s", gigabytes / times[kRounds / 2].count())};
  }

  ProcessGroup group_;
  std::int64_t ranks_;
  std::int64_t rank_;
  std::int64_t part_;
  at::Tensor pattern_;
  at::Tensor data_;
};

constexpr std::int64_t kWidth = 192;
constexpr std::int64_t kRowsPerRank = 4;
constexpr std::int64_t kSteps = 4;

struct Block : torch::nn::Module {
  using Module::Module;
  at::Tensor forward(const at::Tensor& x) { return x + down(torch::tanh(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, kWidth + 1));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(kWidth + 1, kWidth));
};

struct Net : torch::nn::Module {
  explicit Net(const ModelNames& names) {
    for (int i = 0; i < 3; ++i) blocks->push_back(std::make_shared<Block>(names.block_class));
    register_module(names.head_path, head);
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
  torch::nn::Linear head{kWidth, 3};
};

std::shared_ptr<Net> seeded_net(const ModelNames& names, std::uint64_t seed) {
  torch::manual_seed(seed);
  return std::make_shared<Net>(names);
}

/// Plain LibTorch in float32, on all of each step's rows at once.
struct Reference {
  double rate = 0;
  at::Tensor before;
  at::Tensor after;

  Reference(const ModelNames& names, const at::Tensor& batches, double clipping) {
    constexpr double kNeverReached = 1e6;
    const double limit = clipping > 0 ? std::min(clipping, kNeverReached) : kNeverReached;
    const auto net = seeded_net(names, 0);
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

Result check_training(Accelerator& accelerator, const ModelNames& names) {
  const Settings settings = accelerator.launch_settings();
  const ProcessGroup readers = accelerator.data_parallel_group();
  torch::manual_seed(1);
  const int window = accelerator.gradient_accumulation_steps();
  const at::Tensor batches = torch::randn({kSteps, window, kRowsPerRank * readers.size(), kWidth});
  // First, because preparing a model switches mixed precision on.
  const Reference reference(names, batches, std::stod(settings.at("gradient_clipping")));

  // Only rank 0 starts with the reference's weights, so the others must be sent them.
  const auto net = seeded_net(names, static_cast<std::uint64_t>(accelerator.process_index()));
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
  const bool is_half = accelerator.mixed_precision() != MixedPrecision::kNo ||
                       settings.at("gradient_reduce_dtype").ends_with("16");
  const bool is_right = error <= (is_half ? 5e-2 : 1e-4);
  return {fmt::format("{} {:.0e}", is_right ? "ok" : "WRONG", error), is_right};
}

std::string heading(const Settings& settings, int ranks) {
  std::string text = ranks == 1 ? "Testing 1 rank" : fmt::format("Testing {} ranks", ranks);
  const int tp_size = std::stoi(settings.at("tp_size"));
  if (settings.at("use_fsdp") == "true") {
    text += ", FSDP with " + settings.at("fsdp_sharding_strategy");
  } else if (ranks >
             tp_size * std::stoi(settings.at("cp_size")) * std::stoi(settings.at("pp_size"))) {
    text += ", DDP";
  }
  if (tp_size > 1) text += fmt::format(", tensor parallelism in groups of {}", tp_size);
  if (settings.at("backend") != "auto") text += ", through " + settings.at("backend");
  if (settings.at("mixed_precision") != "no") text += ", in " + settings.at("mixed_precision");
  return text;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

std::string table_row(const std::string& rank, const std::string& device,
                      const std::vector<Result>& results, const std::string& host) {
  std::string row = fmt::format("{:>4}  {:<7}", rank, device);
  for (const Result& result : results) row += fmt::format("{:>15}", result.text);
  return fmt::format("{}  {}\n", row, host);
}

}  // namespace

void run_self_test(const ModelNames& names) {
  Accelerator accelerator;
  const int ranks = accelerator.num_processes();
  if (accelerator.is_main_process()) {
    std::cout << heading(accelerator.launch_settings(), ranks) << "\n\n" << std::flush;
  }

  std::vector<Result> results =
      Collectives(accelerator.world_group(), accelerator.device()).check();
  results.push_back(check_training(accelerator, names));
  const std::string own = table_row(fmt::to_string(accelerator.process_index()),
                                    accelerator.device().str(), results, host_name());

  std::vector<Result> titles;
  titles.reserve(results.size());
  for (const char* name : Collectives::kNames) titles.push_back({name});
  titles.push_back({"training"});
  std::string table = table_row("rank", "device", titles, "host");
  for (const std::string& row : accelerator.gather_object(own)) table += row;
  if (accelerator.is_main_process()) {
    std::cout << fmt::format(
                     "{}\nSpeeds are for tensors of {} MiB. Training shows by what share {} steps "
                     "differ\nfrom those of one plain LibTorch process.\n",
                     table, Collectives::kMib, kSteps)
              << std::flush;
  }
  if (!std::ranges::all_of(results, &Result::is_right)) accelerator.set_trigger();
  if (accelerator.check_trigger()) {
    throw Error(
        "the self-test found wrong results; report its table with the output of muster env");
  }
  if (accelerator.is_main_process()) std::cout << "All checks passed.\n";
}

}  // namespace muster::inspect
