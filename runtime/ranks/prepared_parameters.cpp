#include "runtime/ranks/prepared_parameters.h"

#include <mutex>
#include <unordered_set>

namespace muster::detail {
namespace {

struct ParameterList {
  std::mutex mutex;
  std::unordered_multiset<const void*> tensors;
};

/// Never destroyed: operators may still run while the process exits.
ParameterList& parameter_list() {
  static auto* const list = new ParameterList;
  return *list;
}

}  // namespace

std::shared_ptr<void> list_as_prepared(const std::vector<at::Tensor>& parameters) {
  ParameterList& list = parameter_list();
  {
    const std::scoped_lock lock(list.mutex);
    for (const at::Tensor& tensor : parameters) list.tensors.insert(tensor.unsafeGetTensorImpl());
  }
  return {&list, [parameters](ParameterList* held) {
            const std::scoped_lock lock(held->mutex);
            for (const at::Tensor& tensor : parameters) {
              held->tensors.erase(held->tensors.find(tensor.unsafeGetTensorImpl()));
            }
          }};
}

bool any_prepared_parameter() {
  ParameterList& list = parameter_list();
  const std::scoped_lock lock(list.mutex);
  return !list.tensors.empty();
}

bool is_prepared_parameter(const at::Tensor& tensor) {
  const void* base = tensor.is_view() ? tensor._base().unsafeGetTensorImpl() : nullptr;
  ParameterList& list = parameter_list();
  const std::scoped_lock lock(list.mutex);
  return list.tensors.contains(tensor.unsafeGetTensorImpl()) || list.tensors.contains(base);
}

}  // namespace muster::detail
