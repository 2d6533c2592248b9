#include "fsdp/shard_memory.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "core/tensor/operator_call.h"

namespace muster::fsdp {

std::shared_ptr<ShardMemory> ShardMemory::watch(const c10::Storage& storage,
                                                std::weak_ptr<OffloadStreams> offload) {
  auto memory = std::make_shared<ShardMemory>(storage, std::move(offload));
  core::bind_provider(storage, memory);
  core::lend(storage, memory->home_.get());
  return memory;
}

ShardMemory::ShardMemory(const c10::Storage& storage, std::weak_ptr<OffloadStreams> offload)
    : storage_(storage.getWeakStorageImpl()),
      home_(core::take_memory(storage)),
      offload_(std::move(offload)) {}

void ShardMemory::before_write() {
  if (!is_read_ || away_) return;
  const c10::Storage storage(storage_.lock());
  away_ = c10::GetCPUAllocator()->allocate(storage.nbytes());
  std::memcpy(away_.get(), home_.get(), storage.nbytes());
  core::lend(storage, away_.get());
}

void ShardMemory::put_back() {
  if (!away_) return;
  const c10::Storage storage(storage_.lock());
  std::memcpy(home_.get(), away_.get(), storage.nbytes());
  core::lend(storage, home_.get());
  away_.clear();
}

bool ShardMemory::take_over(core::OperatorCall& call) {
  if (!is_read_ || away_) return false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (is_written && core::provider_of(tensor).get() == this) before_write();
  });
  return false;
}

void ShardMemory::acquire(const at::Tensor& /*tensor*/) {
  if (const auto offload = offload_.lock()) offload->uploads.synchronize();
}

}  // namespace muster::fsdp
