#include "apps/train/task.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace muster::train {

std::uint64_t checksum_of(const std::vector<at::Tensor>& tensors) {
  XXH64_hash_t checksum = 0;
  for (const at::Tensor& part : tensors) {
    if (!part.defined()) continue;
    checksum = XXH3_64bits_withSeed(part.const_data_ptr(), part.nbytes(), checksum);
  }
  return checksum;
}

}  // namespace muster::train
