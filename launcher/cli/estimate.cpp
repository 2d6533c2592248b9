#include "launcher/cli/estimate.h"

#include <iostream>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/display.h"
#include "launcher/cli/inspector.h"

namespace muster::cli {
namespace {

struct Estimate {
  std::string use;
  std::string dtype;
  std::uint64_t ranks = 1;
  std::uint64_t host_on_cpus = 0;
  std::uint64_t device = 0;
  std::uint64_t host_on_gpus = 0;

  /// Offloading means nothing there.
  bool is_for_cpus() const { return use != "fsdp_offload"; }

  bool fits_cpus(const launcher::Hardware& hardware) const {
    return is_for_cpus() && host_on_cpus <= hardware.available_bytes / ranks;
  }
  bool fits_gpus(const launcher::Hardware& hardware) const {
    const auto large_enough = std::ranges::count_if(
        hardware.gpus, [&](const launcher::Gpu& gpu) { return device <= gpu.memory_bytes; });
    return std::cmp_greater_equal(large_enough, ranks) &&
           host_on_gpus <= hardware.available_bytes / ranks;
  }
};

std::vector<std::string> chosen_types(std::vector<std::string> names) {
  static const std::vector<Choice> choices = {
      {"float32", "", {"fp32"}}, {"mixed"}, {"bfloat16", "", {"bf16"}}, {"float16", "", {"fp16"}}};
  if (names.empty()) names = {"float32", "mixed", "bfloat16"};
  for (std::string& name : names) {
    try {
      name = choices[index_of_choice(choices, trimmed(name))].word;
    } catch (const Error& error) {
      fail("--dtypes has '{}': {}", name, error.what());
    }
  }
  return names;
}

std::set<std::uint64_t> chosen_rank_counts(const std::vector<int>& counts,
                                           const launcher::Hardware& hardware) {
  if (counts.empty()) return {1, 2, 4, 8, std::max<std::uint64_t>(1, hardware.gpus.size())};
  if (const int lowest = std::ranges::min(counts); lowest < 1) {
    fail("--num-processes has {}: expected whole numbers from 1", lowest);
  }
  return {counts.begin(), counts.end()};
}

void print_json(std::uint64_t parameters, const std::vector<Estimate>& estimates,
                const launcher::Hardware& hardware) {
  using nlohmann::ordered_json;
  ordered_json rows = ordered_json::array();
  for (const Estimate& row : estimates) {
    rows.push_back(
        {{"use", row.use},
         {"dtype", row.dtype},
         {"num_processes", row.ranks},
         {"cpu_host_bytes", row.is_for_cpus() ? ordered_json(row.host_on_cpus) : ordered_json()},
         {"gpu_device_bytes", row.device},
         {"gpu_host_bytes", row.host_on_gpus},
         {"fits_cpus", row.fits_cpus(hardware)},
         {"fits_gpus", row.fits_gpus(hardware)}});
  }
  std::cout << ordered_json{{"parameters", parameters}, {"estimates", rows}}.dump(2) << '\n';
}

void print_table(const std::vector<Estimate>& estimates, const launcher::Hardware& hardware) {
  TextRows rows = {{"", "", "", "On CPUs:", "On GPUs:", "", "Fits"},
                   {"Type", "Use", "Ranks", "host", "device", "host", "here"}};
  for (const Estimate& row : estimates) {
    if (row.use == "inference") rows.emplace_back();
    const bool on_cpus = row.fits_cpus(hardware);
    const bool on_gpus = row.fits_gpus(hardware);
    rows.push_back({row.dtype, row.use, fmt::to_string(row.ranks),
                    row.is_for_cpus() ? size_text(row.host_on_cpus) : "-", size_text(row.device),
                    size_text(row.host_on_gpus),
                    on_gpus ? (on_cpus ? "GPUs, CPUs" : "GPUs") : (on_cpus ? "CPUs" : "no")});
  }
  std::cout << fmt::format("This machine: {} available, {}\n\nMemory for each rank:\n\n{}\n",
                           size_text(hardware.available_bytes), printable(gpus_text(hardware)),
                           aligned(rows, "<<>>>>"))
            << "Training is with AdamW, and FSDP is FULL_SHARD with its automatic units.\n"
               "Activations come on top: muster plan counts them, and chooses the settings.\n";
}

}  // namespace

void estimate_memory(const Request& request) {
  const launcher::Hardware hardware = launcher::detect_hardware();
  const std::set<std::uint64_t> rank_counts = chosen_rank_counts(request.rank_counts, hardware);
  nlohmann::json cases;
  for (const std::string& dtype : chosen_types(request.dtypes)) {
    cases.push_back({"inference", dtype, 1});
    for (const std::string use : {"ddp", "fsdp", "fsdp_offload"}) {
      // The table shows offloading only where there is something to offload from.
      if (use == "fsdp_offload" && hardware.gpus.empty() && !request.json) continue;
      for (const std::uint64_t ranks : rank_counts) cases.push_back({use, dtype, ranks});
    }
  }
  const nlohmann::json answer = ask_inspector({"estimate", request.input, cases.dump()});
  std::vector<Estimate> estimates;
  for (const nlohmann::json& row : answer.at("rows")) {
    estimates.push_back({row[0], row[1], row[2], row[3], row[4], row[5]});
  }
  const std::uint64_t parameters = answer.at("parameters");
  if (request.json) {
    print_json(parameters, estimates, hardware);
    return;
  }
  std::cout << fmt::format("{}: {:.1f} million parameters, in {} under FSDP\n",
                           printable(request.input), static_cast<double>(parameters) / 1e6,
                           counted(answer.at("units"), "unit"));
  print_table(estimates, hardware);
}

}  // namespace muster::cli
