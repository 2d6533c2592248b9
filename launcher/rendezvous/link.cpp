#include "launcher/rendezvous/link.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json_limits.h"
#include "base/network.h"

namespace muster::launcher {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Ending, code, signal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, rank, pid, host, ending, message, last_lines,
                                   also_failed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, version, job, participant, host, settings, command,
                                   local_rank, local_size, store_port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LeftEarly, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stalled, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Warning, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Start, settings, command, first_rank, ranks, first_local_rank,
                                   local_size, machine, machines, store_host, store_port, run_id,
                                   restarts, generation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Welcome, job, term, host)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finish, status, report)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Relay, signal)

void to_json(json& out, const Ended& ended) {
  out = {{"stopped", ended.stopped},
         {"notes", ended.notes},
         {"has_yielded", ended.has_yielded},
         {"has_stepped", ended.has_stepped}};
  if (ended.failure) out["failure"] = *ended.failure;
}

void from_json(const json& in, Ended& ended) {
  in.at("stopped").get_to(ended.stopped);
  in.at("notes").get_to(ended.notes);
  in.at("has_yielded").get_to(ended.has_yielded);
  in.at("has_stepped").get_to(ended.has_stepped);
  if (in.contains("failure")) ended.failure = in.at("failure").get<Failure>();
}

namespace {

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
  const auto is_count = [](int count) { return count >= 1 && count <= kMaxProcesses; };
  const auto is_index = [](int index) { return index >= 0 && index < kMaxProcesses; };
  if (const auto* hello = std::get_if<Hello>(&message)) {
    return is_count(hello->local_size) && is_index(hello->local_rank);
  }
  const auto* start = std::get_if<Start>(&message);
  return start == nullptr || (is_count(start->ranks) && is_count(start->local_size) &&
                              is_index(start->first_rank) && is_index(start->first_local_rank));
}

}  // namespace

std::string encode_message(const Message& message) {
  json frame = {message.index()};
  std::visit(
      [&]<typename Type>(const Type& body) {
        if constexpr (!std::is_empty_v<Type>) frame.push_back(body);
      },
      message);
  std::string bytes;
  json::to_msgpack(frame, bytes);
  return bytes;
}

std::optional<Message> decode_message(const std::string& bytes) try {
  constexpr JsonLimits kLimits = {
      .values = 500'000, .format = JsonLimits::Format::kMessagePack, .allows_reals = false};
  if (json_excess(bytes, kLimits)) return std::nullopt;
  Message message = decode(json::from_msgpack(bytes));
  return is_possible(message) ? std::optional(std::move(message)) : std::nullopt;
} catch (const json::exception&) {
  return std::nullopt;
}

std::string why_refused(const Connection& connection, const std::string& place,
                        const Secret& secret) {
  if (connection.fault() == Connection::Fault::kWrongSecret) {
    return fmt::format(
        "the launcher at {} has another secret than {} on {}. Copy machine 0's secret file to "
        "there, or name a shared one with --secret-file. If the port is in use by another job, "
        "choose another --main-process-port",
        place, secret.file().empty() ? "this job" : secret.file(), host_name());
  }
  if (connection.fault() != Connection::Fault::kForeign) return {};
  return fmt::format("cannot join {}: {}. Check the address, or choose another --main-process-port",
                     place, connection.loss());
}

std::optional<Message> Link::receive() {
  const std::optional<std::string> bytes = connection_.receive();
  if (!bytes) return std::nullopt;
  std::optional<Message> message = decode_message(*bytes);
  if (!message) connection_.drop_as_foreign();
  return message;
}

}  // namespace muster::launcher
