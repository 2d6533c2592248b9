#include "runtime/distributed_model.h"

#include "core/model/flat_gradients.h"
#include "core/torch/views.h"

namespace muster::detail {
namespace {

/// Collective. Gives all ranks the values that rank 0 has, in one broadcast.
void broadcast_buffers(core::Communicator& communicator, const std::vector<at::Tensor>& buffers) {
  std::vector<std::int64_t> offsets = {0};
  for (const at::Tensor& buffer : buffers) {
    offsets.push_back(offsets.back() +
                      core::aligned_count(buffer.numel() * buffer.element_size(), at::kByte));
  }
  if (offsets.back() == 0) return;
  const at::Tensor packed = communicator.allocate(offsets.back(), at::kByte);
  const auto part = [&](std::size_t i) {
    const at::Tensor& buffer = buffers[i];
    const at::Tensor bytes = packed.narrow(0, offsets[i], buffer.numel() * buffer.element_size());
    return bytes.view(buffer.scalar_type()).view(buffer.sizes());
  };
  const bool sends = communicator.rank() == 0;
  for (std::size_t i = 0; sends && i < buffers.size(); ++i) part(i).copy_(buffers[i]);
  communicator.run_in_stream(core::broadcast("sharing rank 0's buffers", packed, 0));
  // Behind autograd's back: a graph that is still to be run may have saved these buffers.
  for (std::size_t i = 0; !sends && i < buffers.size(); ++i) {
    core::copy_into(buffers[i].variable_data(), part(i));
  }
}

}  // namespace

DistributedModel::DistributedModel(core::Communicator& communicator,
                                   std::shared_ptr<core::Strategy> strategy,
                                   const std::vector<at::Tensor>& parameters,
                                   std::vector<at::Tensor> shared_buffers)
    : communicator_(communicator),
      strategy_(std::move(strategy)),
      shared_buffers_(std::move(shared_buffers)),
      hooks_(parameters, *this) {}

void DistributedModel::set_sync(core::Sync sync) {
  replicas_stay_apart_ = sync.replicas_stay_apart;
  strategy_->set_sync(sync);
}

void DistributedModel::average_replicas() {
  strategy_->average_replicas();
  broadcast_buffers(communicator_, shared_buffers_);
}

void DistributedModel::backward_finished() {
  strategy_->backward_finished();
  if (!strategy_->is_unsynced() && !replicas_stay_apart_) {
    broadcast_buffers(communicator_, shared_buffers_);
  }
}

}  // namespace muster::detail
