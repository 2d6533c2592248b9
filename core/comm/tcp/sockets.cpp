#include "core/comm/tcp/sockets.h"

#include <fmt/format.h>

#include <array>
#include <cstring>

#include "base/fail.h"

namespace muster::core::tcp {
namespace {

constexpr const char* kLossesEndpoint = "inproc://losses";
/// For each peer and direction. It is more than the window of a collective ever holds.
constexpr int kQueuedMessages = 64;
constexpr std::size_t kKeyCharacters = 40;

/// ZeroMQ's calls are not restarted after a signal.
template <typename Call>
auto despite_signals(const Call& call) {
  while (true) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

/// Empty if there is none, and `flags` say not to wait.
std::vector<zmq::message_t> receive_frames(zmq::socket_t& socket, zmq::recv_flags flags) {
  std::vector<zmq::message_t> frames;
  while (frames.empty() || frames.back().more()) {
    zmq::message_t frame;
    if (!despite_signals([&] { return socket.recv(frame, flags); })) break;
    frames.push_back(std::move(frame));
  }
  return frames;
}

bool send_frame(zmq::socket_t& socket, zmq::const_buffer frame, zmq::send_flags flags) {
  return despite_signals([&] { return socket.send(frame, flags); }).has_value();
}

std::string key_text(const void* key) {
  std::string text(kKeyCharacters, '\0');
  ::zmq_z85_encode(text.data(), static_cast<const std::uint8_t*>(key), sizeof(Secret::Signature));
  return text;
}

bool is_ipv6(const Address& address) { return address.host().find(':') != std::string::npos; }

std::string endpoint_of(const Address& address, const std::string& port) {
  return is_ipv6(address) ? fmt::format("tcp://[{}]:{}", address.host(), port)
                          : fmt::format("tcp://{}:{}", address.host(), port);
}

/// Answers ZeroMQ's requests for authentication (ZAP), until its context is shut down.
void admit_only(zmq::socket_t requests, const std::string& public_key) {
  constexpr std::size_t kKeyFrame = 6;
  try {
    while (true) {
      const auto request = receive_frames(requests, zmq::recv_flags::none);
      const bool is_ours = request.size() > kKeyFrame &&
                           request[kKeyFrame].size() == sizeof(Secret::Signature) &&
                           key_text(request[kKeyFrame].data()) == public_key;
      const std::array<std::string_view, 5> reply = {"1.0", request.at(1).to_string_view(),
                                                     is_ours ? "200" : "400"};
      for (const std::string_view frame : reply) {
        send_frame(requests, zmq::buffer(frame), zmq::send_flags::sndmore);
      }
      send_frame(requests, {}, zmq::send_flags::none);
    }
  } catch (const zmq::error_t&) {
    requests.close();
  }
}

}  // namespace

Sockets::Sockets(int rank, const Address& here, const Secret& secret) try {
  namespace option = zmq::sockopt;
  const std::string secret_key = key_text(secret.sign("the tcp back end").data());
  std::string public_key(kKeyCharacters, '\0');
  if (::zmq_curve_public(public_key.data(), secret_key.c_str()) != 0) {
    fail("this ZeroMQ cannot encrypt, which the tcp back end needs; install one with libsodium");
  }
  zmq::socket_t requests(context_, zmq::socket_type::rep);
  for (zmq::socket_t* socket : {&in_, &out_, &losses_, &requests}) socket->set(option::linger, 0);
  requests.bind("inproc://zeromq.zap.01");

  in_.set(option::curve_server, true);
  in_.set(option::curve_secretkey, secret_key);
  in_.set(option::zap_domain, "muster");
  in_.set(option::rcvhwm, kQueuedMessages);
  in_.set(option::backlog, SOMAXCONN);
  in_.set(option::ipv6, is_ipv6(here));
  in_.bind(endpoint_of(here, "*"));

  out_.set(option::curve_serverkey, public_key);
  out_.set(option::curve_publickey, public_key);
  out_.set(option::curve_secretkey, secret_key);
  out_.set(option::routing_id, std::to_string(rank));
  out_.set(option::router_mandatory, true);
  out_.set(option::sndhwm, kQueuedMessages);
  out_.set(option::reconnect_ivl, -1);
  // A peer that is suspended meanwhile is for the job's own time-out to find.
  out_.set(option::handshake_ivl, 0);
  if (::zmq_socket_monitor(out_.handle(), kLossesEndpoint,
                           ZMQ_EVENT_CLOSED | ZMQ_EVENT_DISCONNECTED) != 0) {
    throw zmq::error_t();
  }
  // ZeroMQ's thread would wait for room.
  losses_.set(option::rcvhwm, 0);
  losses_.connect(kLossesEndpoint);
  authenticator_ = std::jthread(admit_only, std::move(requests), public_key);
} catch (const zmq::error_t& error) {
  fail("rank {} cannot listen on {} for the ranks of other machines: {}", rank, here.host(),
       error.what());
}

Sockets::~Sockets() {
  ::zmq_socket_monitor(out_.handle(), nullptr, 0);
  context_.shutdown();
}

int Sockets::port() const {
  const std::string bound = in_.get(zmq::sockopt::last_endpoint);
  return std::stoi(bound.substr(bound.rfind(':') + 1));
}

void Sockets::connect(int peer, const Address& address) {
  peers_[peer].endpoint = endpoint_of(address, std::to_string(address.port()));
  out_.set(zmq::sockopt::ipv6, is_ipv6(address));
  out_.set(zmq::sockopt::connect_routing_id, std::to_string(peer));
  despite_signals([&] { out_.connect(endpoint(peer)); });
}

bool Sockets::try_send(int peer, std::span<const std::byte> bytes) try {
  using zmq::send_flags;
  return send_frame(out_, zmq::buffer(std::to_string(peer)),
                    send_flags::sndmore | send_flags::dontwait) &&
         send_frame(out_, {bytes.data(), bytes.size()}, send_flags::none);
} catch (const zmq::error_t& error) {
  if (error.num() != EHOSTUNREACH) throw;
  return false;
}

void Sockets::poll(std::chrono::milliseconds longest) {
  std::array<zmq::pollitem_t, 2> items = {
      {{in_.handle(), 0, ZMQ_POLLIN, 0}, {losses_.handle(), 0, ZMQ_POLLIN, 0}}};
  despite_signals([&] { return zmq::poll(items, longest); });
  std::vector<zmq::message_t> frames;
  while (items[1].revents != 0 &&
         !(frames = receive_frames(losses_, zmq::recv_flags::dontwait)).empty()) {
    note_loss(frames.at(0), frames.at(1).to_string_view());
  }
  while (!(frames = receive_frames(in_, zmq::recv_flags::dontwait)).empty()) {
    inbox(std::stoi(frames.at(0).to_string())).push_back(std::move(frames.at(1)));
  }
}

void Sockets::note_loss(const zmq::message_t& event, std::string_view endpoint) {
  std::uint16_t kind = 0;
  std::memcpy(&kind, event.data(), sizeof kind);
  for (auto& [rank, peer] : peers_) {
    if (peer.endpoint != endpoint || peer.state != State::kOpen) continue;
    peer.state = kind == ZMQ_EVENT_CLOSED ? State::kUnreachable : State::kClosed;
  }
}

void Sockets::flush_on_close() { out_.set(zmq::sockopt::linger, 1000); }

}  // namespace muster::core::tcp
