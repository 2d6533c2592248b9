#include "core/kernels/cpu_kernels.h"

#include <torch/library.h>

#include "core/kernels/attention.h"
#include "core/kernels/gelu.h"
#include "core/kernels/matmul.h"
#include "core/kernels/widening.h"
#include "core/torch/quiet_override.h"

namespace muster::core {
namespace {

struct Kernels {
  torch::Library cpu{torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__};
  torch::Library above_cpu{torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
                           __LINE__};
};

}  // namespace

void choose_cpu_kernels(CpuMatmul choice, const Processor& processor) {
  // Never destroyed: operators may still run while the process exits.
  static auto& kernels = *new std::unique_ptr<Kernels>;
  kernels.reset();
  if (choice == CpuMatmul::kLibtorch) return;

  const QuietOverride quiet;
  kernels = std::make_unique<Kernels>();
  add_matmul_kernels(kernels->cpu, choice, processor);
  add_widening_kernels(kernels->above_cpu, processor);
  if (!processor.has_avx2) return;
  add_attention_kernels(kernels->cpu);
  add_gelu_kernels(kernels->cpu);
}

}  // namespace muster::core
