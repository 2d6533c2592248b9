#include "core/comm/copies.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "core/tensor/views.h"

namespace muster::core {
namespace {

/// Tensors of any types, end to end in one buffer.
class PackedObject {
 public:
  /// One that is this full takes no more.
  static constexpr std::int64_t kFullBytes = std::int64_t{64} << 20;

  void add(const at::Tensor& like) {
    constexpr std::int64_t kLine = 64;
    parts_.emplace_back(like, bytes_);
    bytes_ += (static_cast<std::int64_t>(like.nbytes()) + kLine - 1) / kLine * kLine;
  }
  std::int64_t bytes() const { return bytes_; }

  at::Tensor part(const at::Tensor& buffer, std::size_t index) const {
    const auto& [like, first] = parts_[index];
    const at::Tensor run = buffer.narrow(0, first, static_cast<std::int64_t>(like.nbytes()));
    return run.view(like.scalar_type()).view(like.sizes());
  }

 private:
  std::vector<std::pair<at::Tensor, std::int64_t>> parts_;
  std::int64_t bytes_ = 0;
};

}  // namespace

void overwrite(const at::Tensor& tensor, const at::Tensor& values) {
  const c10::InferenceMode its_mode(tensor.is_inference());
  copy_into(tensor.variable_data(), values);
}

void copy_from_rank_0(ProcessGroup& process_group, const std::string& tag,
                      const std::vector<at::Tensor>& tensors) {
  PackedObject packed;
  for (const at::Tensor& tensor : tensors) packed.add(tensor);
  if (packed.bytes() == 0) return;
  const at::Tensor buffer = process_group.allocate(packed.bytes(), at::kByte);
  const bool sends = process_group.rank() == 0;
  for (std::size_t i = 0; sends && i < tensors.size(); ++i) {
    packed.part(buffer, i).copy_(tensors[i].detach());
  }
  process_group.run_in_stream(broadcast(tag, buffer, 0));
  for (std::size_t i = 0; !sends && i < tensors.size(); ++i) {
    overwrite(tensors[i], packed.part(buffer, i));
  }
}

void take_lowest_offers(ProcessGroup& process_group, const std::string& tag,
                        const std::vector<Offer>& offers,
                        const std::function<void(std::size_t, const at::Tensor&)>& take) {
  if (offers.empty()) return;
  const std::int64_t nobody = process_group.size();
  std::vector<std::int64_t> sources;
  sources.reserve(offers.size());
  for (const Offer& offer : offers) {
    sources.push_back(offer.values.defined() ? process_group.rank() : nobody);
  }
  const at::Tensor lowest = at::from_blob(sources.data(), {std::ssize(sources)}, at::kLong);
  process_group.run(all_reduce(tag, lowest, Reduction::kMin).between_hosts());

  for (std::size_t first = 0, end = 0; first < offers.size(); first = end) {
    PackedObject packed;
    while (end < offers.size() && packed.bytes() < PackedObject::kFullBytes) {
      packed.add(offers[end++].like);
    }
    if (packed.bytes() == 0) continue;
    // A broadcast has one source. Adding zeros to the bits can have one for each part.
    const at::Tensor buffer = process_group.allocate(packed.bytes(), at::kByte).zero_();
    for (std::size_t i = first; i < end; ++i) {
      if (sources[i] != process_group.rank()) continue;
      packed.part(buffer, i - first).copy_(offers[i].values.detach());
    }
    process_group.run_in_stream(all_reduce(tag, buffer.view(at::kInt), Reduction::kSum));
    for (std::size_t i = first; i < end; ++i) {
      if (sources[i] != nobody) take(i, packed.part(buffer, i - first));
    }
  }
}

}  // namespace muster::core
