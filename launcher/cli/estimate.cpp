#include "launcher/cli/estimate.h"

#include <iostream>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/display.h"
#include "launcher/cli/inspector.h"
#include "launcher/cli/training_memory.h"

namespace muster::cli {
namespace {

struct Estimate {
  Use use{};
  std::string dtype;
  std::uint64_t ranks = 1;
  Footprint tensors;
  /// What a rank takes of the host's memory before its first tensor. It depends on LibTorch's
  /// build.
  std::uint64_t process_bytes = 0;

  /// Offloading means nothing there.
  bool is_for_cpus() const { return use != Use::kFsdpOffloaded; }
  std::uint64_t host_on_cpus() const { return process_bytes + tensors.device; }
  std::uint64_t host_on_gpus() const { return process_bytes + tensors.offloaded; }

  bool fits_cpus(const launcher::Hardware& hardware) const {
    return is_for_cpus() && host_on_cpus() <= hardware.available_bytes / ranks;
  }
  bool fits_gpus(const launcher::Hardware& hardware) const {
    const auto large_enough = std::ranges::count_if(hardware.gpus, [&](const launcher::Gpu& gpu) {
      return tensors.device <= gpu.memory_bytes;
    });
    return std::cmp_greater_equal(large_enough, ranks) &&
           host_on_gpus() <= hardware.available_bytes / ranks;
  }
};

std::string use_name(Use use) {
  constexpr std::array kNames = {"inference", "ddp", "fsdp", "fsdp_offload"};
  return kNames.at(static_cast<std::size_t>(use));
}

std::vector<std::pair<std::string, Number>> chosen_numbers(std::vector<std::string> names) {
  static const std::vector<Choice> choices = {
      {"float32", "", {"fp32"}}, {"mixed"}, {"bfloat16", "", {"bf16"}}, {"float16", "", {"fp16"}}};
  constexpr std::array<Number, 4> kNumbers = {{{4}, {4, true}, {2}, {2}}};
  if (names.empty()) names = {"float32", "mixed", "bfloat16"};
  std::vector<std::pair<std::string, Number>> numbers;
  for (const std::string& name : names) {
    try {
      const std::size_t index = index_of_choice(choices, trimmed(name));
      numbers.emplace_back(choices[index].word, kNumbers.at(index));
    } catch (const Error& error) {
      fail("--dtypes has '{}': {}", name, error.what());
    }
  }
  return numbers;
}

std::set<std::uint64_t> chosen_rank_counts(const std::vector<int>& counts,
                                           const launcher::Hardware& hardware) {
  if (counts.empty()) return {1, 2, 4, 8, std::max<std::uint64_t>(1, hardware.gpus.size())};
  if (const int lowest = std::ranges::min(counts); lowest < 1) {
    fail("--num-processes has {}: expected whole numbers from 1", lowest);
  }
  return {counts.begin(), counts.end()};
}

void print_json(const ModelSize& model, const std::vector<Estimate>& estimates,
                const launcher::Hardware& hardware) {
  using nlohmann::ordered_json;
  ordered_json rows = ordered_json::array();
  for (const Estimate& row : estimates) {
    rows.push_back(
        {{"use", use_name(row.use)},
         {"dtype", row.dtype},
         {"num_processes", row.ranks},
         {"cpu_host_bytes", row.is_for_cpus() ? ordered_json(row.host_on_cpus()) : ordered_json()},
         {"gpu_device_bytes", row.tensors.device},
         {"gpu_host_bytes", row.host_on_gpus()},
         {"fits_cpus", row.fits_cpus(hardware)},
         {"fits_gpus", row.fits_gpus(hardware)}});
  }
  std::cout << ordered_json{{"parameters", model.parameters()}, {"estimates", rows}}.dump(2)
            << '\n';
}

void print_table(const std::vector<Estimate>& estimates, const launcher::Hardware& hardware) {
  TextRows rows = {{"", "", "", "On CPUs:", "On GPUs:", "", "Fits"},
                   {"Type", "Use", "Ranks", "host", "device", "host", "here"}};
  for (const Estimate& row : estimates) {
    if (row.use == Use::kInference) rows.emplace_back();
    const bool on_cpus = row.fits_cpus(hardware);
    const bool on_gpus = row.fits_gpus(hardware);
    rows.push_back({row.dtype, use_name(row.use), fmt::to_string(row.ranks),
                    row.is_for_cpus() ? size_text(row.host_on_cpus()) : "-",
                    size_text(row.tensors.device), size_text(row.host_on_gpus()),
                    on_gpus ? (on_cpus ? "GPUs, CPUs" : "GPUs") : (on_cpus ? "CPUs" : "no")});
  }
  std::cout << fmt::format("This machine: {} available, {}\n\nMemory for each rank:\n\n{}\n",
                           size_text(hardware.available_bytes), printable(gpus_text(hardware)),
                           aligned(rows, "<<>>>>"))
            << "Training is with AdamW, and FSDP is FULL_SHARD with its automatic units.\n"
               "Leave room for activations, and on GPUs for CUDA and NCCL themselves.\n";
}

}  // namespace

void estimate_memory(const Request& request) {
  const launcher::Hardware hardware = launcher::detect_hardware();
  const auto numbers = chosen_numbers(request.dtypes);
  const std::set<std::uint64_t> rank_counts = chosen_rank_counts(request.rank_counts, hardware);
  const nlohmann::json sizes = ask_inspector({"units", request.input});
  const ModelSize model{.units = sizes.at("units"),
                        .root = sizes.at("root"),
                        .largest_tensor = sizes.at("largest_tensor"),
                        .may_be_tied = sizes.at("may_be_tied"),
                        .buffer_bytes = sizes.at("buffer_bytes")};

  const std::uint64_t process_bytes = sizes.at("process_bytes");
  std::vector<Estimate> estimates;
  for (const auto& [dtype, number] : numbers) {
    estimates.push_back(
        {Use::kInference, dtype, 1, footprint(model, Use::kInference, number, 1), process_bytes});
    for (const Use use : {Use::kDdp, Use::kFsdp, Use::kFsdpOffloaded}) {
      // The table shows offloading only where there is something to offload from.
      if (use == Use::kFsdpOffloaded && hardware.gpus.empty() && !request.json) continue;
      for (const std::uint64_t ranks : rank_counts) {
        estimates.push_back(
            {use, dtype, ranks, footprint(model, use, number, ranks), process_bytes});
      }
    }
  }
  if (request.json) {
    print_json(model, estimates, hardware);
    return;
  }
  std::cout << fmt::format("{}: {:.1f} million parameters, in {} under FSDP\n",
                           printable(request.input), static_cast<double>(model.parameters()) / 1e6,
                           counted(model.units.size() + (model.root > 0 ? 1 : 0), "unit"));
  print_table(estimates, hardware);
}

}  // namespace muster::cli
