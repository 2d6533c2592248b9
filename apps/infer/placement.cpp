#include "apps/infer/placement.h"

#include <fmt/format.h>
#include <muster/big_model.h>
#include <muster/error.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <ranges>

namespace muster::infer {
namespace {

/// What only `Accelerator::prepare` does would otherwise be left out in silence.
void refuse_launcher_settings(const Accelerator& accelerator) {
  if (accelerator.distributed_type() == DistributedType::kFsdp) {
    throw Error("a device map does not go with FSDP; launch without it");
  }
  if (accelerator.data_parallel_group().size() < accelerator.num_processes()) {
    throw Error("a device map does not go with tensor parallelism; launch without --tp-size");
  }
  if (accelerator.mixed_precision() != MixedPrecision::kNo) {
    throw Error("a device map does not go with mixed precision; launch with --mixed-precision no");
  }
}

}  // namespace

Placement::Placement(Accelerator& accelerator, ModuleRef model, const Arguments& arguments)
    : accelerator_(accelerator), model_(model), arguments_(arguments) {
  if (!arguments.device_map) return;
  if (accelerator.num_processes() > 1) {
    throw Error(fmt::format(
        "a device map is for one process, but this job has {}; run muster-infer alone, or drop the "
        "flags for device maps and shard the model with `muster launch --use-fsdp`",
        accelerator.num_processes()));
  }
  refuse_launcher_settings(accelerator);
  const PlanOptions options{.max_memory = parse_max_memory(arguments.max_memory),
                            .no_split_classes = arguments.no_split_classes,
                            .offload_buffers = arguments.offload_buffers};
  map_ = make_device_map(model_, *arguments.device_map, options);
  if (!arguments.print_plan) return;
  const auto format = arguments.print_plan == "json" ? PlanFormat::kJson : PlanFormat::kTable;
  if (!(std::cout << describe_plan(model_, map_, options, format) << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write the plan");
  }
}

void Placement::load(PrepareOptions weights) const {
  if (map_.empty()) {
    accelerator_.prepare(model_, weights);
    return;
  }
  std::filesystem::path folder = arguments_.offload_folder;
  // No file has quantised weights. /tmp is often in memory.
  if (folder.empty() && arguments_.quantize) {
    const char* const own = std::getenv("TMPDIR");
    folder = own != nullptr && *own != '\0' ? own : "/var/tmp";
  }
  const DispatchOptions options{.offload_folder = folder,
                                .offload_buffers = arguments_.offload_buffers,
                                .no_split_classes = arguments_.no_split_classes,
                                .pin_memory = !arguments_.no_pin_memory};
  if (weights.weights.empty()) {
    dispatch_model(model_, map_, options);
    return;
  }
  // In one process the modes are all the same.
  weights.load_mode = LoadMode::kAuto;
  load_checkpoint_and_dispatch(model_, map_, weights, options);
}

c10::Device Placement::device() const {
  if (map_.empty()) return accelerator_.device();
  const Place first = std::ranges::min(std::views::values(map_));
  return first.is_disk() ? c10::Device(c10::kCPU) : first.device();
}

}  // namespace muster::infer
