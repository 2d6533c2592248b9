#include "base/network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/fail.h"

namespace muster {

Address Address::resolve(const std::string& host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) {
    return resolve(host.substr(1, host.size() - 2), port);
  }
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int code = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first)) {
    fail("cannot find the machine '{}': {}. Check the name, or give an IP address", host,
         ::gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, &::freeaddrinfo);
  const addrinfo* found = first;
  while (found != nullptr && found->ai_family != AF_INET) found = found->ai_next;
  if (found == nullptr) found = first;
  Address address;
  address.size_ = found->ai_addrlen;
  std::memcpy(&address.storage_, found->ai_addr, found->ai_addrlen);
  return address;
}

Address Address::for_serving(const std::string& host, int port) {
  const Address address = resolve(host, port);
  const bool means_loopback =
      host.find(address.host()) != std::string::npos || host.starts_with("localhost");
  return address.is_loopback() && !means_loopback ? resolve("0.0.0.0", port) : address;
}

Address Address::local_end(const Descriptor& socket) {
  Address address;
  if (::getsockname(socket.get(), address.raw(), &address.size_) != 0) {
    fail("cannot read the address of a socket: {}", errno_text());
  }
  return address;
}

Address Address::remote_end(const Descriptor& socket) {
  Address address;
  if (::getpeername(socket.get(), address.raw(), &address.size_) != 0) {
    fail("cannot read the address of a connection: {}", errno_text());
  }
  return address;
}

Descriptor Address::accept(const Descriptor& listener, Address& peer) {
  peer = {};
  return Descriptor(::accept4(listener.get(), peer.raw(), &peer.size_, SOCK_CLOEXEC));
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(raw(), size_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

int Address::port() const {
  std::array<char, NI_MAXSERV> text{};
  ::getnameinfo(raw(), size_, nullptr, 0, text.data(), text.size(), NI_NUMERICSERV);
  return std::stoi(text.data());
}

Address Address::with_port(int port) const { return resolve(host(), port); }

Address Address::all_interfaces() const {
  return resolve(storage_.ss_family == AF_INET ? "0.0.0.0" : "::", 0);
}

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

Address Address::route_from_here() const {
  const Descriptor socket(::socket(storage_.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const Address target = with_port(1);
  if (::connect(socket.get(), target.raw(), target.size_) != 0) {
    fail("this machine has no route to {}: {}", host(), errno_text());
  }
  return local_end(socket).with_port(0);
}

Descriptor Address::try_bind() const {
  Descriptor socket(::socket(storage_.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), raw(), size_) != 0) {
    return {};
  }
  return socket;
}

Descriptor Address::bind() const {
  Descriptor socket = try_bind();
  if (!socket) fail_taken();
  return socket;
}

Descriptor Address::try_listen() const {
  Descriptor socket = try_bind();
  return socket && ::listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : Descriptor();
}

Descriptor Address::listen() const {
  Descriptor socket = try_listen();
  if (!socket) fail_taken();
  return socket;
}

void Address::fail_taken() const {
  const std::string cause = errno_text();
  fail(
      "cannot use port {} on {}: {}. Choose another with --main-process-port, or with MASTER_PORT "
      "under another launcher",
      port(), host(), cause);
}

Descriptor Address::try_connect(Seconds limit) const {
  Descriptor socket(::socket(storage_.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (::connect(socket.get(), raw(), size_) != 0 && errno != EINPROGRESS) return {};
  pollfd connected{socket.get(), POLLOUT, 0};
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (::poll(&connected, 1, static_cast<int>(limit.count() * 1000)) > 0) {
    ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  // With nobody listening, TCP can connect a socket to itself.
  if (error == 0 && local_end(socket).port() == port() && local_end(socket).host() == host()) {
    const linger free_the_port_at_once{.l_onoff = 1};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &free_the_port_at_once, sizeof(linger));
    error = ECONNREFUSED;
  }
  errno = error;
  if (error != 0) return {};
  ::fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

std::string host_name() {
  std::array<char, NI_MAXHOST> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

int port_for_job(const std::string& name) {
  constexpr std::size_t kFirst = 20000;
  constexpr std::size_t kCount = 9000;
  return static_cast<int>(kFirst + (std::hash<std::string>{}(name) % kCount));
}

}  // namespace muster
