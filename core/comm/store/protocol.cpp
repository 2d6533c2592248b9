#include "core/comm/store/protocol.h"

#include "base/wire.h"

namespace muster::core::store {

std::string Request::encode() const {
  std::string bytes(1, static_cast<char>(operation));
  for (const std::string& field : {key, to_text(value), to_text(expected)}) {
    bytes.append(wire::bytes_of(field.size())).append(field);
  }
  return bytes;
}

Request Request::decode(std::string_view bytes) {
  const auto take = [&](std::size_t size) {
    const std::string_view part = bytes.substr(0, size);
    bytes = bytes.substr(size);
    return part;
  };
  const auto take_field = [&] { return take(wire::number_in(take(wire::kNumberBytes))); };
  Request request;
  request.operation = static_cast<Operation>(take(1).front());
  request.key = take_field();
  request.value = to_bytes(take_field());
  request.expected = to_bytes(take_field());
  return request;
}

}  // namespace muster::core::store
