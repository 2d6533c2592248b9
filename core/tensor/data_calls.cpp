#include "core/tensor/data_calls.h"

#include <vector>

#include "core/autograd/backward_hooks.h"
#include "core/tensor/tensor_keys.h"

namespace muster::core {
namespace {

thread_local std::vector<std::weak_ptr<DataCallWatcher::Hear>> data_call_watchers;

}  // namespace

DataCallWatcher::DataCallWatcher(Hear hear) : hear_(std::make_shared<Hear>(std::move(hear))) {
  std::erase_if(data_call_watchers, [](const auto& watcher) { return watcher.expired(); });
  data_call_watchers.push_back(hear_);
}

void DataCallWatcher::announce(const at::TensorBase& tensor) {
  if (data_call_watchers.empty() || !tensor.defined() || tensor.requires_grad() ||
      in_backward_pass() || c10::impl::tls_is_dispatch_key_excluded(kInterceptKey)) {
    return;
  }
  for (const auto& watcher : data_call_watchers) {
    if (const auto hear = watcher.lock()) (*hear)(tensor);
  }
}

}  // namespace muster::core
