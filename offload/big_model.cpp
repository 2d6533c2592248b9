#include <muster/big_model.h>

#include "base/fail.h"
#include "core/model/named_tensors.h"
#include "offload/dispatch.h"

namespace muster {

void dispatch_model(ModuleRef model, const DeviceMap& map, const DispatchOptions& options) {
  offload::dispatch(model, map, nullptr, options);
}

void load_checkpoint_and_dispatch(ModuleRef model, const DeviceMap& map,
                                  const PrepareOptions& checkpoint,
                                  const DispatchOptions& options) {
  if (checkpoint.weights.empty()) {
    fail("load_checkpoint_and_dispatch was given no weights; name them, or call dispatch_model");
  }
  if (checkpoint.load_mode != LoadMode::kAuto) {
    fail("load_checkpoint_and_dispatch involves no other rank, so leave load_mode at kAuto");
  }
  offload::dispatch(model, map, &checkpoint, options);
}

void cpu_offload(ModuleRef model, c10::Device main_device, DispatchOptions options) {
  if (options.main_device && Place(*options.main_device) != Place(main_device)) {
    fail("cpu_offload was given two main devices, {} and {}; leave out the one in the options",
         main_device.str(), options.main_device->str());
  }
  options.main_device = main_device;
  dispatch_model(model, {{"", Place(c10::kCPU)}}, options);
}

void disk_offload(ModuleRef model, const std::filesystem::path& offload_folder,
                  DispatchOptions options) {
  if (!options.offload_folder.empty() && options.offload_folder != offload_folder) {
    fail("disk_offload was given two folders, {} and {}; leave out the one in the options",
         offload_folder.string(), options.offload_folder.string());
  }
  options.offload_folder = offload_folder;
  if (const core::NamedTensors named_tensors(model);
      !options.main_device && !named_tensors.tensors.empty()) {
    options.main_device = named_tensors.tensors.front().tensor.device();
  }
  dispatch_model(model, {{"", Place::disk()}}, options);
}

}  // namespace muster
