#include "core/tensor/init/deferred.h"

#include <c10/core/CPUAllocator.h>
#include <muster/empty_init.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "base/memory.h"
#include "core/tensor/init/recorder.h"
#include "core/text.h"

namespace muster::core {
namespace {

constexpr const char* kHollowExplanation =
    "This tensor was made under muster::init_empty_weights and has no memory yet. Call "
    "Accelerator::prepare on its model first, or dispatch it. In a constructor, use tensor "
    "operators or item() "
    "instead of data_ptr() and accessor(), or fill a fresh torch::empty or torch::zeros.";

std::shared_ptr<Tape> shared_tape() {
  static std::weak_ptr<Tape> current;
  auto tape = current.lock();
  if (!tape) current = tape = std::make_shared<Tape>();
  return tape;
}

/// Null if the system will not promise that much.
c10::DataPtr promise_zeros(std::size_t bytes) {
  // Private pages count against a limit on the data size even while they are only promised, so a
  // large model would leave nothing of it.
  rlimit data{};
  const bool is_limited = ::getrlimit(RLIMIT_DATA, &data) == 0 && data.rlim_cur != RLIM_INFINITY;
  void* memory =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
             (is_limited ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return {};
  // A huge page would make the neighbours of a touched tensor look touched too.
  ::madvise(memory, bytes, MADV_NOHUGEPAGE);
  return c10::InefficientStdFunctionContext::makeDataPtr(
      memory, [bytes](void* start) { ::munmap(start, bytes); }, c10::kCPU);
}

bool is_untouched(void* memory, std::size_t bytes) {
  std::vector<unsigned char> resident(whole_pages(bytes) / page_bytes());
  return ::mincore(memory, bytes, resident.data()) == 0 &&
         std::ranges::none_of(resident, [](unsigned char flags) { return (flags & 1U) != 0; });
}

}  // namespace

std::shared_ptr<Deferred> Deferred::of(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<Deferred>(provider_of(tensor));
}

at::Tensor Deferred::make_blank(const at::Tensor& like) {
  at::Tensor tensor = make_recorded(like, false);
  const auto deferred = of(tensor);
  deferred->blank_ = promise_zeros(deferred->bytes_);
  if (deferred->blank_) lend(tensor.storage(), deferred->blank_.get());
  return tensor;
}

at::Tensor Deferred::make_recorded(const at::Tensor& like, bool lost_autograd) {
  at::Tensor tensor = make_hollow(like.sizes(), like.strides(), like.scalar_type(), at::kCPU);
  bind_provider(tensor.storage(),
                std::make_shared<Deferred>(tensor.storage().nbytes(), lost_autograd));
  hollow_out(tensor.storage(), kHollowExplanation);
  return tensor;
}

std::recursive_mutex& Deferred::mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

Deferred::Deferred(std::size_t bytes, bool lost_autograd)
    : tape_(shared_tape()),
      bytes_(bytes),
      cell_(tape_->add_cell(bytes)),
      lost_autograd_(lost_autograd) {}

bool Deferred::can_record() const { return is_hollow() || is_untouched(blank_.get(), bytes_); }

Tape::View Deferred::record(const at::Tensor& tensor) {
  require_no_late_access();
  if (blank_) {
    hollow_out(tensor.storage(), kHollowExplanation);
    retired_ = std::exchange(blank_, {});
  }
  return Tape::View::of(cell_, tensor);
}

at::Tensor Deferred::converted(const at::Tensor& tensor, at::ScalarType dtype) const {
  return init_empty_weights([&] { return tensor.to(dtype); });
}

void Deferred::materialise(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex());
  // One operator can name the same storage twice.
  if (provider_of(tensor).get() != this) return;
  unbind(tensor.storage(), blank_ ? std::move(blank_) : take_memory(replay()));
}

at::Tensor Deferred::values(const at::Tensor& tensor) const {
  const std::scoped_lock lock(mutex());
  return make_view(blank_ ? tensor.storage() : replay(), tensor.sizes(), tensor.strides(),
                   tensor.storage_offset(), tensor.scalar_type());
}

c10::Storage Deferred::replay() const {
  require_no_late_access();
  return tape_->replay(cell_);
}

void Deferred::require_no_late_access() const {
  if (!retired_ || is_untouched(retired_.get(), bytes_)) return;
  fail(
      "under init_empty_weights, a constructor took a pointer or accessor to a tensor of {} bytes, "
      "ran an operator on that tensor, and then used the pointer. Use the pointer before the "
      "operator, or tensor operators alone",
      bytes_);
}

bool Deferred::take_over(OperatorCall& call) { return record_after_construction(call); }

void Deferred::acquire(const at::Tensor& tensor) {
  if (provider_of(tensor).get() != this) return;
  // A constructor may look at what it made. Afterwards, only tables and masks that it kept for
  // itself are computed on demand: a model that ran now would ignore its checkpoint.
  if (is_hollow() && !is_constructing() && (tensor.requires_grad() || lost_autograd_)) {
    fail(
        "a parameter of shape {} from init_empty_weights was used before it had values; call "
        "Accelerator::prepare on its model first, or dispatch it, and check that the parameter is "
        "registered",
        shape_text(tensor.sizes()));
  }
  materialise(tensor);
}

at::Tensor values_of(const at::Tensor& tensor) {
  const auto pending = Pending::of(tensor);
  return pending ? pending->values(tensor) : tensor.detach();
}

void materialise(const at::Tensor& tensor, bool keep_values) {
  const auto pending = Pending::of(tensor);
  if (!pending) return;
  if (keep_values || !fills_its_storage(tensor)) {
    pending->materialise(tensor);
  } else {
    unbind(tensor.storage(), c10::GetCPUAllocator()->allocate(tensor.storage().nbytes()));
  }
}

}  // namespace muster::core
