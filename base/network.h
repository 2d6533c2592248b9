#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>

#include "base/descriptor.h"
#include "base/seconds.h"

namespace muster {

inline constexpr const char* kLoopback = "127.0.0.1";

/// An IPv4 or IPv6 address, and a port.
class Address {
 public:
  /// Prefers IPv4. Throws if the name is unknown.
  static Address resolve(const std::string& host, int port);
  /// What to listen on for others to reach this machine as `host`. That is all of its interfaces
  /// only if the name is one that the machine itself takes for loopback, as Debian does its own.
  static Address for_serving(const std::string& host, int port);
  static Address local_end(const Descriptor& socket);
  static Address remote_end(const Descriptor& socket);
  /// The next connection, and in `peer` where it is from. Empty, with `errno` set, if there is
  /// none.
  static Descriptor accept(const Descriptor& listener, Address& peer);

  /// In numbers.
  std::string host() const;
  int port() const;
  Address with_port(int port) const;
  /// What to listen on for any address of this one's family, at a free port.
  Address all_interfaces() const;
  bool is_loopback() const;
  /// The address of this machine from which it would reach this one. Nothing is sent.
  Address route_from_here() const;

  /// A TCP socket that is bound here (port 0: any free one) and not yet listening. In that state it
  /// keeps the system from handing the port to anyone else, while one server can still ask for it
  /// by number. That is how the launcher holds a port for rank 0, in whatever language.
  /// Empty, with `errno` set, if it cannot be had.
  Descriptor try_bind() const;
  /// The same, but it throws.
  Descriptor bind() const;
  // The same, but it is listening.
  Descriptor try_listen() const;
  Descriptor listen() const;
  /// Empty, with `errno` set, if nothing answered in time.
  Descriptor try_connect(Seconds limit) const;

 private:
  [[noreturn]] void fail_taken() const;
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t size_ = sizeof storage_;
};

std::string host_name();

/// For processes that have nothing in common but the name of their job. It is below the ports that
/// the system hands out by itself.
int port_for_job(const std::string& name);

}  // namespace muster
