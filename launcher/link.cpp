#include "launcher/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "settings/fail.h"
#include "settings/json_limits.h"

namespace muster::launcher {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Ending, code, signal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, rank, pid, host, ending, message, last_lines,
                                   also_failed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, version, job, seat, host, settings, command, local_rank,
                                   local_size, store_port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LeftEarly, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stalled, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Notice, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Start, settings, command, first_rank, ranks, first_local_rank,
                                   local_size, machine, machines, store_host, store_port, run_id,
                                   restarts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finish, status, report)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Relay, signal)

void to_json(json& out, const Ended& ended) {
  out = {{"stopped", ended.stopped}, {"notes", ended.notes}};
  if (ended.failure) out["failure"] = *ended.failure;
}

void from_json(const json& in, Ended& ended) {
  in.at("stopped").get_to(ended.stopped);
  in.at("notes").get_to(ended.notes);
  if (in.contains("failure")) ended.failure = in.at("failure").get<Failure>();
}

namespace {

// A frame is this mark, its length in eight hexadecimal digits, and MessagePack. Unlike JSON, that
// takes arguments and output that are not UTF-8.
constexpr std::string_view kMark = "muster:";
constexpr std::size_t kFrameHeaderBytes = kMark.size() + 8;
constexpr std::size_t kLargestFrameBytes = std::size_t{8} << 20;
constexpr const char* kForeign = "it does not speak as muster launch does";

template <std::size_t Index = 0>
Message decode(const json& frame) {
  using Type = std::variant_alternative_t<Index, Message>;
  if constexpr (Index + 1 < std::variant_size_v<Message>) {
    if (frame.at(0) != Index) return decode<Index + 1>(frame);
  }
  if constexpr (std::is_empty_v<Type>) {
    return Type{};
  } else {
    return frame.at(1).get<Type>();
  }
}

/// Whether its counts are ones that a launcher can have sent.
bool is_possible(const Message& message) {
  const auto is_count = [](int count) { return count >= 1 && count <= kMostProcesses; };
  const auto is_index = [](int index) { return index >= 0 && index < kMostProcesses; };
  if (const auto* hello = std::get_if<Hello>(&message)) {
    return is_count(hello->local_size) && is_index(hello->local_rank);
  }
  const auto* start = std::get_if<Start>(&message);
  return start == nullptr || (is_count(start->ranks) && is_count(start->local_size) &&
                              is_index(start->first_rank) && is_index(start->first_local_rank));
}

std::optional<Message> parse_frame(const std::string& frame) try {
  constexpr JsonLimits kLimits = {
      .values = 500'000, .format = JsonLimits::Format::kMessagePack, .allows_reals = false};
  if (json_excess(frame, kLimits)) return std::nullopt;
  Message message = decode(json::from_msgpack(frame));
  return is_possible(message) ? std::optional(std::move(message)) : std::nullopt;
} catch (const json::exception&) {
  return std::nullopt;
}

}  // namespace

Link::Link(Descriptor socket, Seconds timeout) : socket_(std::move(socket)) {
  const auto set = [&](int level, int option, const auto& value) {
    ::setsockopt(socket_.get(), level, option, &value, sizeof value);
  };
  const int seconds = static_cast<int>(std::clamp(timeout.count(), 2.0, 60.0));
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, seconds * 1000);
  set(SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = seconds});
}

void Link::send(const Message& message) {
  json frame = {message.index()};
  std::visit(
      [&]<typename Type>(const Type& body) {
        if constexpr (!std::is_empty_v<Type>) frame.push_back(body);
      },
      message);
  std::string bytes;
  json::to_msgpack(frame, bytes);
  bytes.insert(0, fmt::format("{}{:08x}", kMark, bytes.size()));
  for (std::string_view rest = bytes; socket_ && !rest.empty();) {
    const ssize_t count = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      rest.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      // It stays open for `receive` to find its end, after whatever came before that.
      ::shutdown(socket_.get(), SHUT_RDWR);
      return;
    }
  }
}

std::optional<Message> Link::receive() {
  read_available();
  if (!kMark.starts_with(std::string_view(received_).substr(0, kMark.size()))) lose(kForeign);
  if (received_.size() < kFrameHeaderBytes || loss_ == kForeign) return std::nullopt;
  const std::size_t size = std::strtoul(received_.substr(kMark.size(), 8).c_str(), nullptr, 16);
  if (size > kLargestFrameBytes) lose(kForeign);
  if (received_.size() - kFrameHeaderBytes < size) return std::nullopt;
  const std::string frame = received_.substr(kFrameHeaderBytes, size);
  received_.erase(0, kFrameHeaderBytes + size);
  std::optional<Message> message = parse_frame(frame);
  if (!message) lose(kForeign);
  return message;
}

void Link::read_available() {
  std::array<char, 4096> buffer;
  while (socket_ && received_.size() < kFrameHeaderBytes + kLargestFrameBytes) {
    const ssize_t count = ::recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count > 0) {
      received_.append(buffer.data(), static_cast<std::size_t>(count));
    } else if (count == 0 || errno == ECONNRESET) {
      lose("its launcher has gone");
    } else if (errno == EAGAIN || errno == EINTR) {
      return;
    } else {
      lose(fmt::format("the machine or the network is down ({})", errno_text()));
    }
  }
}

void Link::lose(std::string cause) {
  loss_ = std::move(cause);
  socket_.close();
}

}  // namespace muster::launcher
