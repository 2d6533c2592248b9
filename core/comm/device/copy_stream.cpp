#include "core/comm/device/copy_stream.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "core/comm/device/gpus.h"
#include "core/text.h"

namespace muster::core {
namespace {

c10::Stream callers_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// For destructors. A device that has failed says so again at its next use.
void try_to_wait(const std::function<void()>& wait) {
  try {
    wait();
  } catch (const std::exception& error) {
    warn("could not wait for a copy between the CPU and the device: " + plain_message(error));
  }
}

}  // namespace

at::Tensor empty_pinned(c10::Device device, std::int64_t count, at::ScalarType dtype) {
  if (!device.is_cuda() || count == 0) {
    return at::empty({count}, at::dtype(dtype).pinned_memory(count > 0));
  }
  if (const auto memory = allocate_pinned(device, count * c10::elementSize(dtype))) {
    return at::from_blob(memory.get(), {count}, [memory](void* /*data*/) {}, dtype);
  }
  static std::once_flag once;
  std::call_once(once, [] {
    warn("no more memory can be pinned, so some copies to and from the GPU will not overlap");
  });
  return at::empty({count}, dtype);
}

class CopyStream::Copy {
 public:
  Copy(c10::Stream home, std::vector<at::Tensor> tensors)
      : home_(home), tensors_(std::move(tensors)), done_(home.device_type()) {}
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() {
    try_to_wait([&] { done_.block(home_); });
  }

  c10::Event& done() { return done_; }

 private:
  c10::Stream home_;
  std::vector<at::Tensor> tensors_;
  c10::Event done_;
};

CopyStream::CopyStream(c10::Device device)
    : stream_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)),
      last_(device.type()) {}

CopyStream::~CopyStream() {
  try_to_wait([&] { synchronize(); });
}

Work CopyStream::run(const at::Tensor& on_host, std::vector<at::Tensor> on_device,
                     const std::function<void()>& copies) {
  const c10::Device device = stream_.device();
  const auto copy = std::make_shared<Copy>(callers_stream(device), std::move(on_device));
  c10::Event ready(device.type());
  ready.record(callers_stream(device));
  ready.block(stream_);
  // What was launched before an error must be waited for all the same.
  std::exception_ptr failure;
  try {
    const c10::StreamGuard on_copy_stream(stream_);
    copies();
  } catch (...) {
    failure = std::current_exception();
  }
  copy->done().record(stream_);
  {
    const std::scoped_lock lock(mutex_);
    last_.record(stream_);
    if (std::ranges::none_of(in_use_,
                             [&](const at::Tensor& used) { return used.is_same(on_host); })) {
      in_use_.push_back(on_host);
    }
  }
  if (failure) std::rethrow_exception(failure);
  return Work([copy, device] { copy->done().block(callers_stream(device)); });
}

void CopyStream::synchronize() {
  const std::scoped_lock lock(mutex_);
  if (in_use_.empty()) return;
  last_.synchronize();
  in_use_.clear();
}

}  // namespace muster::core
