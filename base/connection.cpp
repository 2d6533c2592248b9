#include "base/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/fail.h"
#include "base/wire.h"

namespace muster {
namespace {

constexpr std::string_view kProtocolMark = "muster/2";
constexpr std::size_t kRandomBytes = 32;
static_assert(sizeof(Secret::Signature) == crypto_secretbox_KEYBYTES);

const unsigned char* as_unsigned(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string_view as_chars(const Secret::Signature& signature) {
  return {reinterpret_cast<const char*>(signature.data()), signature.size()};
}

std::string new_challenge() {
  std::string random(kRandomBytes, '\0');
  ::randombytes_buf(random.data(), random.size());
  return std::string(kProtocolMark) + random;
}

std::string nonce_for(std::uint64_t count) {
  return wire::bytes_of(count).append(crypto_secretbox_NONCEBYTES - wire::kNumberBytes, '\0');
}

}  // namespace

std::string Connection::Cipher::seal(std::string_view plain) {
  std::string sealed(plain.size() + crypto_secretbox_MACBYTES, '\0');
  ::crypto_secretbox_easy(reinterpret_cast<unsigned char*>(sealed.data()), as_unsigned(plain),
                          plain.size(), as_unsigned(nonce_for(count++)), key.data());
  return sealed;
}

std::optional<std::string> Connection::Cipher::open(std::string_view sealed) {
  std::string plain(sealed.size() - crypto_secretbox_MACBYTES, '\0');
  const int status = ::crypto_secretbox_open_easy(reinterpret_cast<unsigned char*>(plain.data()),
                                                  as_unsigned(sealed), sealed.size(),
                                                  as_unsigned(nonce_for(count++)), key.data());
  return status == 0 ? std::optional(std::move(plain)) : std::nullopt;
}

Connection::Connection(Descriptor socket, Role role, Secret secret, Seconds timeout)
    : socket_(std::move(socket)), role_(role), secret_(std::move(secret)) {
  const auto set = [&](int level, int option, const auto& value) {
    ::setsockopt(socket_.get(), level, option, &value, sizeof value);
  };
  // In milliseconds it must fit an int.
  const int seconds = static_cast<int>(std::clamp(timeout.count(), 2.0, 2e6));
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, seconds * 1000);
  set(SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = seconds});
  if (role_ == Role::kClient) {
    challenges_ = new_challenge();
    write(challenges_);
  }
}

bool Connection::shake_hands() {
  if (stage_ == Stage::kChallenge) take_challenge();
  if (stage_ == Stage::kProof) take_proof();
  return is_trusted();
}

void Connection::take_challenge() {
  const std::optional<std::string> theirs = read(kProtocolMark.size() + kRandomBytes);
  const std::string_view so_far = theirs ? *theirs : received_;
  if (!kProtocolMark.starts_with(so_far.substr(0, kProtocolMark.size()))) {
    drop_as_foreign();
    return;
  }
  if (!theirs) return;
  stage_ = Stage::kProof;
  challenges_ += *theirs;
  if (role_ == Role::kClient) {
    write(as_chars(sign("proof", Role::kClient)));
    return;
  }
  const std::string own = new_challenge();
  challenges_ += own;
  write(own);
}

void Connection::take_proof() {
  const std::optional<std::string> proof = read(sizeof(Secret::Signature));
  if (!proof) return;
  const Role peer = role_ == Role::kClient ? Role::kServer : Role::kClient;
  const bool is_right = ::crypto_verify_32(as_unsigned(*proof), sign("proof", peer).data()) == 0;
  if (role_ == Role::kServer) {
    write(as_chars(is_right ? sign("proof", role_) : Secret::Signature{}));
  }
  if (!is_right) {
    lose(Fault::kWrongSecret, "it has another secret");
    return;
  }
  stage_ = Stage::kTrusted;
  outgoing_.key = sign("key", role_);
  incoming_.key = sign("key", peer);
  for (const std::string& message : std::exchange(held_back_, {})) send(message);
}

Secret::Signature Connection::sign(std::string_view what, Role role) const {
  return secret_.sign(fmt::format("{} of the {} {}", what,
                                  role == Role::kClient ? "client" : "server", challenges_));
}

void Connection::send(std::string_view message) {
  if (!is_trusted()) {
    held_back_.emplace_back(message);
    return;
  }
  std::string frame = outgoing_.seal(wire::bytes_of(message.size()));
  frame += outgoing_.seal(message);
  write(frame);
}

std::optional<std::string> Connection::receive() {
  if (!shake_hands()) return std::nullopt;
  if (!size_) {
    const std::optional<std::string> header = read_sealed(wire::kNumberBytes);
    if (!header) return std::nullopt;
    size_ = wire::number_in(*header);
  }
  std::optional<std::string> message = read_sealed(*size_);
  if (message) size_.reset();
  return message;
}

std::optional<std::string> Connection::read_sealed(std::size_t size) {
  const std::optional<std::string> sealed = read(size + crypto_secretbox_MACBYTES);
  if (!sealed) return std::nullopt;
  std::optional<std::string> plain = incoming_.open(*sealed);
  if (!plain) lose(Fault::kBroken, "a message was changed on its way");
  return plain;
}

std::optional<std::string> Connection::read(std::size_t size) {
  std::array<char, 16384> buffer;
  while (socket_) {
    if (received_.size() == size) return std::exchange(received_, {});
    const std::size_t wanted = std::min(buffer.size(), size - received_.size());
    const ssize_t count = ::recv(socket_.get(), buffer.data(), wanted, MSG_DONTWAIT);
    if (count > 0) {
      received_.append(buffer.data(), static_cast<std::size_t>(count));
    } else if (count == 0 || errno == ECONNRESET) {
      lose(Fault::kBroken, "it has gone");
    } else if (errno == EAGAIN || errno == EINTR) {
      break;
    } else {
      lose(Fault::kBroken, fmt::format("the machine or the network is down ({})", errno_text()));
    }
  }
  return std::nullopt;
}

void Connection::write(std::string_view bytes) {
  while (socket_ && !bytes.empty()) {
    const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      // It stays open for `receive` to find its end, after whatever came before that.
      ::shutdown(socket_.get(), SHUT_RDWR);
      return;
    }
  }
}

void Connection::drop_as_foreign() {
  lose(Fault::kForeign, "it does not speak as this version of Muster does");
}

void Connection::lose(Fault fault, std::string cause) {
  fault_ = fault;
  loss_ = std::move(cause);
  socket_.close();
}

}  // namespace muster
