#include "launcher/hardware.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/memory.h"
#include "base/text.h"
#include "launcher/coordinator/mpirun.h"
#include "launcher/platform/capture.h"
#include "launcher/platform/cores.h"
#include "launcher/platform/gpus.h"

namespace muster::launcher {
namespace {

/// What follows the colon on the first line with that label. Empty if there is none.
std::string labelled_value(const char* file, std::string_view label) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(label)) return std::string(trimmed(line.substr(line.find(':') + 1)));
  }
  return {};
}

std::uint64_t leading_number(const std::string& text) {
  return std::strtoull(text.c_str(), nullptr, 10);
}

bool is_installed(const std::string& program) {
  try {
    locate(program);
    return true;
  } catch (const StartError&) {
    return false;
  }
}

/// nvidia-smi itself takes no notice of CUDA_VISIBLE_DEVICES.
std::vector<Gpu> list_gpus() {
  const auto allowed = allowed_gpus();
  const std::string listing = capture(
      {"nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"},
      Seconds(20));
  std::vector<Gpu> gpus;
  for (const std::string& line : split(listing, '\n')) {
    const std::vector<std::string> fields = split(line, ',');
    if (fields.size() < 4) continue;
    const auto names_it = [&](const std::string& id) {
      return id == fields[0] || (id.starts_with("GPU-") && fields[1].starts_with(id));
    };
    if (!allowed || std::ranges::any_of(*allowed, names_it)) {
      gpus.push_back({fields[3], leading_number(fields[2]) << 20});
    }
  }
  return gpus;
}

}  // namespace

Hardware detect_hardware() {
  Hardware hardware{.processor = labelled_value("/proc/cpuinfo", "model name"),
                    .cores = usable_cores(),
                    .memory_bytes = total_memory(),
                    .available_bytes = available_memory(),
                    .mpirun = find_mpirun(),
                    .allocation = slurm::allocated_nodes()};
  hardware.has_slurm = !hardware.allocation.empty() || is_installed("srun");
  try {
    if (is_installed("nvidia-smi")) hardware.gpus = list_gpus();
  } catch (const Error& error) {
    hardware.gpu_trouble = error.what();
  }
  if (hardware.gpus.empty()) {
    hardware.gpus.resize(static_cast<std::size_t>(gpu_count({})), {"NVIDIA GPU"});
  }
  return hardware;
}

}  // namespace muster::launcher
