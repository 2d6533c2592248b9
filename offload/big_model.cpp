#include <muster/big_model.h>

#include "base/fail.h"
#include "core/model/named_tensors.h"
#include "core/tensor/operator_call.h"
#include "offload/dispatch.h"
#include "offload/providers.h"
#include "offload/torchscript.h"

namespace muster {
namespace {

class Holds {
 public:
  Holds() = default;
  Holds(const Holds&) = delete;
  Holds& operator=(const Holds&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if not even a few bytes can be allocated.
  ~Holds() {
    const core::NoInterception own_operators;
    for (const auto& weight : held_) weight->release(/*was_written=*/true);
  }

  void add(const at::Tensor& tensor) {
    const core::NoInterception own_operators;
    if (const auto archived = offload::Archived::of(tensor)) archived->acquire(tensor);
    if (auto weight = std::dynamic_pointer_cast<offload::Offloaded>(core::provider_of(tensor))) {
      weight->hold(tensor);
      held_.push_back(std::move(weight));
    }
  }

 private:
  std::vector<std::shared_ptr<offload::Offloaded>> held_;
};

}  // namespace

void dispatch_model(const ModuleOrScript& model, const DeviceMap& map,
                    const DispatchOptions& options) {
  offload::dispatch(model, map, nullptr, options);
}

void load_checkpoint_and_dispatch(const ModuleOrScript& model, const DeviceMap& map,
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

void cpu_offload(const ModuleOrScript& model, c10::Device main_device, DispatchOptions options) {
  if (options.main_device && Place(*options.main_device) != Place(main_device)) {
    fail("cpu_offload was given two main devices, {} and {}; leave out the one in the options",
         main_device.str(), options.main_device->str());
  }
  options.main_device = main_device;
  dispatch_model(model, {{"", Place(c10::kCPU)}}, options);
}

void disk_offload(const ModuleOrScript& model, const std::filesystem::path& offload_folder,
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

Scope hold_weights(const ModuleOrScript& module) {
  auto holds = std::make_shared<Holds>();
  const core::NamedTensors named_tensors(module);
  for (const core::ModelTensor& entry : named_tensors.tensors) holds->add(entry.tensor);
  return Scope(detail::Held{std::move(holds)});
}

}  // namespace muster
