#include "launcher/cli/report.h"

#include <fmt/ranges.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "base/text.h"
#include "launcher/cli/config_commands.h"
#include "launcher/cli/display.h"
#include "launcher/cli/inspector.h"
#include "launcher/platform/capture.h"

namespace muster::cli {
namespace {

void print_section(const std::string& title, const std::function<void(TextRows&)>& fill) {
  TextRows rows;
  std::string trouble;
  try {
    fill(rows);
  } catch (const std::exception& error) {
    trouble = "  Error: " + printable(error.what()) + "\n";
  }
  if (rows.empty() && trouble.empty()) rows.push_back({"none"});
  std::cout << styled(Style::kBold, title) << '\n' << aligned(rows) << trouble << '\n';
}

std::string system_name() {
  utsname system{};
  ::uname(&system);
  std::string name = fmt::format("{} {} {}", system.sysname, system.release, system.machine);
  std::ifstream release("/etc/os-release");
  for (std::string line; std::getline(release, line);) {
    std::erase(line, '"');
    if (line.starts_with("PRETTY_NAME=")) name += ", " + line.substr(line.find('=') + 1);
  }
  return name;
}

void add_versions(TextRows& rows) {
  rows = {{"Muster", MUSTER_VERSION}, {"System", system_name()}, {"Compiler", __VERSION__}};
  const nlohmann::json build = ask_inspector({"build"});
  rows.push_back({"LibTorch", build.at("libtorch")});
  rows.push_back({"Its CPU kernels", build.at("cpu_kernels")});
  rows.push_back({"GPUs that it can use", build.at("gpus").dump()});
  rows.push_back(
      {"Back ends built",
       fmt::to_string(fmt::join(build.at("backends").get<std::vector<std::string>>(), ", "))});
}

void add_hardware(TextRows& rows) {
  const launcher::Hardware hardware = launcher::detect_hardware();
  const std::string allocation =
      hardware.allocation.empty()
          ? "installed; outside an allocation"
          : "an allocation of " + counted(hardware.allocation.size(), "node");
  rows = {{"Processor", hardware.processor.empty() ? "unknown" : hardware.processor},
          {"Usable cores", fmt::to_string(hardware.cores)},
          {"Memory", fmt::format("{}, of which {} are available", size_text(hardware.memory_bytes),
                                 size_text(hardware.available_bytes))},
          {"GPUs", gpus_text(hardware)},
          {"Slurm", hardware.has_slurm ? allocation : "not found"},
          {"mpirun", hardware.mpirun.value_or("not found")}};
  if (!hardware.mpirun) return;
  const std::string version = launcher::capture({*hardware.mpirun, "--version"}, Seconds(20));
  rows.push_back({"MPI", version.substr(0, version.find('\n'))});
}

/// By name, because a report is made public and other variables may hold secrets.
void add_variables(TextRows& rows) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    const bool is_muster =
        name == configuration::kFileVariable ||
        (name.starts_with("MUSTER_") && find_setting(lower_snake(name.substr(7))) != nullptr);
    if (is_muster || name.starts_with("NCCL_") || name.ends_with("_NUM_THREADS") ||
        name == "CUDA_VISIBLE_DEVICES") {
      rows.push_back({name, text.substr(std::min(text.size(), name.size() + 1))});
    }
  }
  std::ranges::sort(rows);
}

}  // namespace

void report_environment(const Request& request) {
  print_section("Versions", add_versions);
  print_section("This machine", add_hardware);
  print_section("Variables", add_variables);
  configuration::Resolution resolution;
  print_section("Config", [&](TextRows& rows) {
    const auto file = configuration::file_to_read(request.config_file);
    rows.push_back({"File", file ? file->string() : "none"});
    resolution =
        configuration::resolve({file, configuration::environment_layer(), {}, planned_ranks});
    for (const std::string& warning : resolution.warnings) rows.push_back({"Notice", warning});
  });
  print_section("Settings that are given",
                [&](TextRows& rows) { rows = setting_rows(resolution, false); });
}

}  // namespace muster::cli
