#include "core/kernels/processor.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace muster::core {
namespace {

#ifdef __x86_64__
/// Before Clang 19, `__builtin_cpu_supports` does not know it.
bool has_avx512_fp16() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __builtin_cpu_supports("avx512f") != 0 &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & bit_AVX512FP16) != 0;
}
#endif

}  // namespace

const Processor& this_processor() {
  static const Processor processor = {
#ifdef __x86_64__
      .is_amd = __builtin_cpu_is("amd") != 0,
      .has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
      .has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl"),
      .has_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
      .has_fp16 = has_avx512_fp16(),
#elif defined(__aarch64__)
      .has_bf16 = (::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0,
      .has_fp16 = (::getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0,
#endif
  };
  return processor;
}

}  // namespace muster::core
