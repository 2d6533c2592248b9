#include "core/kernels/processor.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace muster::core {

const Processor& this_processor() {
  static const Processor processor = {
#ifdef __x86_64__
      .is_amd = __builtin_cpu_is("amd") != 0,
      .has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
      .has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl"),
      .has_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
      .has_fp16 = __builtin_cpu_supports("avx512fp16") != 0,
#elif defined(__aarch64__)
      .has_bf16 = (::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0,
      .has_fp16 = (::getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0,
#endif
  };
  return processor;
}

}  // namespace muster::core
