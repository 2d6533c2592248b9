#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>

#include "settings/descriptor.h"
#include "settings/fail.h"

namespace muster {

inline constexpr const char* kLoopback = "127.0.0.1";

inline sockaddr_in loopback_address(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(static_cast<std::uint16_t>(port)),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

/// A TCP socket bound to a loopback port (0: any free one) and not yet listening. In that state it
/// keeps the system from handing the port to anyone else, while one server can still ask for it by
/// number. That is how the launcher holds a port for rank 0, whatever language that is written in.
inline Descriptor bind_loopback(int port) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const sockaddr_in address = loopback_address(port);
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    fail(
        "cannot use port {} on {}: {}. Without --main-process-port, muster launch picks a free one",
        port, kLoopback, errno_text());
  }
  return socket;
}

inline int bound_port(const Descriptor& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  if (::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    fail("cannot read the port of a socket: {}", errno_text());
  }
  return ntohs(address.sin_port);
}

}  // namespace muster
