#include "parallel/pipeline/messages.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/tensor/tensor_keys.h"

namespace muster::pp {
namespace {

using Sizes = std::vector<std::int64_t>;
using nlohmann::json;

/// The first piece of a header starts with the length of all of it, and mostly is all of it.
constexpr std::int64_t kFirstPieceBytes = 1024;

/// The receiver's zeros give way to the sender's bytes.
core::Work exchange_piece(core::ProcessGroup& ranks, int peer, const std::string& tag,
                          const at::Tensor& piece) {
  core::ProcessGroup& pair =
      ranks.subgroup({std::min(ranks.rank(), peer), std::max(ranks.rank(), peer)});
  return pair.start(core::all_reduce(tag, piece, Reduction::kMax).between_hosts());
}

at::Tensor all_elements_of(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

/// A number, such as a size, goes with the header.
bool is_number(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0 && !tensor.requires_grad();
}

json read_header(core::ProcessGroup& ranks, int source, const std::string& tag) {
  const auto next_piece = [&](std::int64_t bytes) {
    const at::Tensor piece = at::zeros({bytes}, at::kByte);
    exchange_piece(ranks, source, tag, piece).wait();
    const auto* first = piece.const_data_ptr<std::uint8_t>();
    return std::vector(first, first + bytes);
  };
  std::vector<std::uint8_t> header = next_piece(kFirstPieceBytes);
  std::int64_t length = 0;
  std::memcpy(&length, header.data(), sizeof length);
  if (length > kFirstPieceBytes) {
    std::ranges::copy(next_piece(length - kFirstPieceBytes), std::back_inserter(header));
  }
  return json::from_cbor(header.begin() + sizeof length, header.begin() + length);
}

}  // namespace

PackedMessage::PackedMessage(const TensorMap& values, core::ProcessGroup& ranks) {
  const c10::NoGradGuard no_grad;
  std::map<const void*, int> users;
  for (const auto& [name, tensor] : values) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_quantized()) {
      fail("'{}' is no dense tensor, so it cannot go from one stage to another; erase it", name);
    }
    ++users[tensor.storage().unsafeGetStorageImpl()];
  }
  json entries = json::array();
  for (const auto& [name, tensor] : values) {
    const auto slice = core::context_slice_of(tensor);
    const at::Tensor& own = slice ? slice->local : tensor;
    // A later view may depend on the order of the dimensions in memory.
    const Sizes strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
    const Sizes own_strides = at::infer_dense_strides(own.sizes(), strides);
    json& entry = entries.emplace_back(
        json{{"name", json::binary({name.begin(), name.end()})},
             {"dtype", tensor.scalar_type()},
             {"sizes", own.sizes().vec()},
             {"strides", own_strides},
             {"on_cpu", tensor.is_cpu()},
             {"autocast", (tensor.key_set() & core::kPrecisionKeys).raw_repr()},
             {"gradient", tensor.requires_grad()},
             {"aliased", users.at(tensor.storage().unsafeGetStorageImpl()) > 1}});
    if (slice) entry["slicing"] = {slice->slicing.dim, slice->slicing.owners.numbers(), strides};
    const at::Tensor buffer = own.device() == ranks.device() && !is_number(tensor)
                                  ? ranks.allocate(own.numel(), own.scalar_type())
                                  : at::empty({own.numel()}, own.options());
    buffer.as_strided(own.sizes(), own_strides).copy_(own);
    if (is_number(tensor)) {
      const auto* bytes = static_cast<const std::uint8_t*>(buffer.const_data_ptr());
      entry["value"] = json::binary({bytes, bytes + buffer.nbytes()});
    } else {
      buffers_.push_back(buffer);
    }
  }
  header_.resize(sizeof(std::int64_t));
  json::to_cbor(entries, header_);
  const std::int64_t length = std::ssize(header_);
  std::memcpy(header_.data(), &length, sizeof length);
  header_.resize(std::max(length, kFirstPieceBytes));
}

core::Work PackedMessage::send(core::ProcessGroup& ranks, int destination,
                               const std::string& tag) const {
  const at::Tensor header = at::empty({std::ssize(header_)}, at::kByte);
  std::ranges::copy(header_, header.mutable_data_ptr<std::uint8_t>());
  core::Work work = exchange_piece(ranks, destination, tag, header.slice(0, 0, kFirstPieceBytes));
  if (header.numel() > kFirstPieceBytes) {
    work = std::move(work).with(
        exchange_piece(ranks, destination, tag, header.slice(0, kFirstPieceBytes)));
  }
  for (const at::Tensor& buffer : buffers_) {
    work = std::move(work).with(ranks.send(tag, buffer, destination));
  }
  return work;
}

TensorMap Message::take() {
  arrival.wait();
  for (const auto& [name, sliced] : slicings) {
    at::Tensor& tensor = values.at(name);
    const c10::DispatchKeySet autocast = tensor.key_set() & core::kPrecisionKeys;
    const core::LocalOperators local;
    tensor = core::make_sliced(tensor, sliced.first, sliced.second);
    core::keys_of(tensor) = tensor.key_set() | autocast;
  }
  return std::move(values);
}

Message receive_message(core::ProcessGroup& ranks, int source, const std::string& tag,
                        core::ProcessGroup& context) {
  Message message;
  for (const json& entry : read_header(ranks, source, tag)) {
    const json::binary_t& letters = entry.at("name").get_binary();
    const std::string name(letters.begin(), letters.end());
    at::Tensor tensor = at::empty_strided(
        entry.at("sizes").get<Sizes>(), entry.at("strides").get<Sizes>(),
        at::device(entry.at("on_cpu") == true ? c10::Device(c10::kCPU) : ranks.device())
            .dtype(entry.at("dtype").get<at::ScalarType>()));
    if (entry.contains("value")) {
      std::ranges::copy(entry.at("value").get_binary(),
                        static_cast<std::uint8_t*>(tensor.mutable_data_ptr()));
    } else {
      message.arrival =
          std::move(message.arrival).with(ranks.receive(tag, all_elements_of(tensor), source));
    }
    core::keys_of(tensor) =
        tensor.key_set() |
        c10::DispatchKeySet(c10::DispatchKeySet::RAW, entry.at("autocast").get<std::uint64_t>());
    if (entry.contains("slicing")) {
      const auto [dim, owners, strides] =
          entry.at("slicing").get<std::tuple<std::int64_t, Sizes, Sizes>>();
      message.slicings[name] = {
          {&context, dim, core::Partition::of_numbers(owners), core::SliceAxis::kContext}, strides};
    }
    if (entry.at("gradient") == true) message.differentiable.insert(name);
    if (entry.at("aliased") == true) message.aliased.insert(name);
    message.values[name] = std::move(tensor);
  }
  return message;
}

}  // namespace muster::pp
