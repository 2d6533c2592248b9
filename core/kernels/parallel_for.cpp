#include "core/kernels/parallel_for.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace muster::core {

void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t begin, std::int64_t end)>& body) {
  if (count <= grain || at::get_num_threads() == 1) {
    body(0, count);
    return;
  }
  // The iterator's loop is compiled into LibTorch. A byte stands for each item, and is not touched.
  const at::TensorBase items = at::detail::empty_cpu({count}, at::kByte);
  const char* first = static_cast<const char*>(items.const_data_ptr());
  at::TensorIterator::borrowing_nullary_op(items).for_each(
      [&](char** data, const std::int64_t* /*strides*/, std::int64_t size, std::int64_t /*one*/) {
        body(data[0] - first, data[0] - first + size);
      },
      grain);
}

}  // namespace muster::core
