#include "tests/placement/runs.h"

#include <fmt/format.h>
#include <muster/big_model.h>
#include <muster/tensor_file.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/mock/device.h"

namespace muster::test {
namespace {

using Script = torch::jit::Module;
using Placing = std::function<void(const Script&)>;

/// Gives the places their shares of the model's size as budgets.
Placing planned(const std::map<Place, double>& shares) {
  return [shares](const Script& model) {
    const auto bytes = static_cast<double>(compute_module_sizes(model).at(""));
    PlanOptions options;
    for (const auto& [place, share] : shares) {
      options.max_memory[place] = static_cast<std::uint64_t>(share * bytes);
    }
    dispatch_model(model, infer_auto_device_map(model, options));
  };
}

/// Each module with parameters is on the other device from the one before, so every block is split.
void alternate(const Script& model) {
  DeviceMap map{{"", mock::device(0)}};
  for (const auto& [path, module] : model.named_modules()) {
    if (path.empty() || module.parameters(/*recurse=*/false).size() == 0) continue;
    map.emplace(path, mock::device(static_cast<c10::DeviceIndex>(map.size() % 2)));
  }
  dispatch_model(model, map);
}

std::map<std::string, Placing> ways_to_place(const std::filesystem::path& offload_folder) {
  const c10::Device first = mock::device(0);
  const DispatchOptions all{.offload_buffers = true};
  const DispatchOptions all_to_device{.offload_buffers = true, .main_device = first};
  return {{"cpu_offload", [=](const Script& model) { cpu_offload(model, first, all); }},
          {"disk_offload", [=](const Script& model) { disk_offload(model, offload_folder, all); }},
          {"disk_to_device",
           [=](const Script& model) { disk_offload(model, offload_folder, all_to_device); }},
          {"two_devices", planned({{first, 0.8}, {mock::device(1), 1}})},
          {"alternating", alternate},
          {"device_cpu_disk", planned({{first, 0.6}, {"cpu", 0.5}})}};
}

}  // namespace

void run_placed(const std::filesystem::path& folder) {
  const c10::InferenceMode inference;
  std::vector<c10::IValue> inputs;
  for (const auto& [name, tensor] : load_tensors(folder / "inputs.safetensors")) {
    inputs.emplace_back(tensor);
  }
  nlohmann::json report;
  for (const auto& [way, place] : ways_to_place(folder / "offload")) {
    Script model = load_torchscript(folder / "model.pt");
    place(model);
    report["model_bytes"] = compute_module_sizes(model).at("");
    for (c10::DeviceIndex index = 0; index < 2; ++index) {
      report[way]["at_rest"].push_back(mock::usage(mock::device(index)).bytes);
    }
    mock::reset_usage();
    TensorMap results;
    // TorchScript profiles its first run and optimises later ones, and those also prefetch.
    for (int pass = 0; pass < 3; ++pass) {
      for (const auto& entry : model.forward(inputs).toGenericDict()) {
        results[fmt::format("{}.{}", entry.key().toStringRef(), pass)] =
            entry.value().toTensor().cpu();
      }
    }
    save_tensors(results, folder / (way + ".safetensors"));
    for (c10::DeviceIndex index = 0; index < 2; ++index) {
      report[way]["received"].push_back(mock::usage(mock::device(index)).received_bytes);
    }
    report[way]["races"] = mock::take_races();
  }
  std::cout << report << '\n';
}

}  // namespace muster::test
