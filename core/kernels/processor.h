#pragma once

namespace muster::core {

/// What the choice of a CPU kernel depends on.
struct Processor {
  bool is_amd = false;
  /// With fused multiply-add.
  bool has_avx2 = false;
  bool has_avx512 = false;
  /// Instructions that multiply in these types, and do not only convert them.
  bool has_bf16 = false;
  bool has_fp16 = false;
};

const Processor& this_processor();

}  // namespace muster::core
