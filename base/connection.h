#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/seconds.h"
#include "base/secret.h"

// Note [Who can join]
// All that Muster's processes say to each other over a socket goes through a `Connection`.
//
// 1. The client and then the server send a mark and a random challenge.
// 2. The client signs both challenges with the secret (libsodium's `crypto_auth`). If that is right
//    the server signs them too, under another label, and else it sends zeros. So a stranger who
//    connects gets nothing against which to try guesses, and no proof serves a second time.
// 3. Each direction has its own key, made in the same way. Every length and every message is sealed
//    (`crypto_secretbox`) with its number for a nonce, so that whoever carries the bytes cannot
//    read, change, repeat or reorder them.
//
// Until its peer has given proof, a connection reads a fixed few bytes, and parses nothing.
namespace muster {

/// Messages between two holders of a secret. For one thread at a time.
class Connection {
 public:
  enum class Role : std::uint8_t { kClient, kServer };
  enum class Fault : std::uint8_t { kNone, kBroken, kForeign, kWrongSecret };

  /// It counts as lost when the other machine has been silent for `timeout`. Its system does the
  /// answering, so a process that is suspended is not lost.
  Connection(Descriptor socket, Role role, Secret secret, Seconds timeout);

  const Descriptor& socket() const { return socket_; }
  /// Takes the handshake as far as it goes without waiting. Returns `is_trusted`.
  bool shake_hands();
  /// Whether the other end has proved that it holds the secret.
  bool is_trusted() const { return stage_ == Stage::kTrusted; }

  /// The message is held back until the other end is trusted. Does nothing after a loss.
  void send(std::string_view message);
  /// The next message, if all of it has come. It never waits, and reads nothing beyond that one.
  std::optional<std::string> receive();

  /// Once `receive` has nothing more: why no more will come.
  Fault fault() const { return fault_; }
  /// The same in words. Empty while the connection is good.
  const std::string& loss() const { return loss_; }
  /// For a message that makes no sense.
  void drop_as_foreign();

 private:
  enum class Stage : std::uint8_t { kChallenge, kProof, kTrusted };

  /// One direction.
  struct Cipher {
    std::string seal(std::string_view plain);
    /// Empty if it is not the next that the other end has sealed.
    std::optional<std::string> open(std::string_view sealed);

    Secret::Signature key{};
    std::uint64_t count = 0;
  };

  void take_challenge();
  void take_proof();
  /// Signs both challenges, as one of the two ends.
  Secret::Signature sign(std::string_view what, Role role) const;
  std::optional<std::string> read_sealed(std::size_t size);
  /// Exactly that many bytes, once they have come.
  std::optional<std::string> read(std::size_t size);
  void write(std::string_view bytes);
  void lose(Fault fault, std::string cause);

  Descriptor socket_;
  Role role_;
  Secret secret_;
  Stage stage_ = Stage::kChallenge;
  /// The client's, and then the server's.
  std::string challenges_;
  Cipher outgoing_;
  Cipher incoming_;
  std::vector<std::string> held_back_;
  std::string received_;
  /// That of the message under way.
  std::optional<std::uint64_t> size_;
  Fault fault_ = Fault::kNone;
  std::string loss_;
};

}  // namespace muster
