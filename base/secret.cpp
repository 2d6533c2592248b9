#include "base/secret.h"

#include <fmt/ranges.h>
#include <sodium.h>

#include <utility>

#include "base/fail.h"

namespace muster {
namespace {

static_assert(sizeof(Secret::Signature) == crypto_auth_BYTES);

/// All that uses libsodium has a `Secret` first.
void start_sodium() {
  static const int status = ::sodium_init();
  if (status < 0) fail("cannot start libsodium");
}

std::string hexadecimal(const Secret::Signature& bytes) {
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

/// Whoever poses as a job's port sees a proof, and can try guesses against it at leisure. So a text
/// that is short enough to be a password costs each guess 64 MiB and a tenth of a second.
Secret::Signature key_of(const std::string& text) {
  constexpr std::size_t kLongestPassword = 40;
  static_assert(sizeof(Secret::Signature) == crypto_auth_KEYBYTES);
  start_sodium();
  Secret::Signature key;
  if (text.size() > kLongestPassword) {
    ::crypto_generichash(key.data(), key.size(),
                         reinterpret_cast<const unsigned char*>(text.data()), text.size(), nullptr,
                         0);
    return key;
  }
  // The machines have nothing else in common to salt it with.
  constexpr std::array<unsigned char, crypto_pwhash_SALTBYTES> kSalt = {'m', 'u', 's',
                                                                        't', 'e', 'r'};
  if (::crypto_pwhash(key.data(), key.size(), text.data(), text.size(), kSalt.data(),
                      crypto_pwhash_argon2id_OPSLIMIT_INTERACTIVE,
                      crypto_pwhash_argon2id_MEMLIMIT_INTERACTIVE,
                      crypto_pwhash_ALG_ARGON2ID13) != 0) {
    fail("there is too little memory to make a key of a short secret; use one of over {} bytes",
         kLongestPassword);
  }
  return key;
}

}  // namespace

Secret::Secret(std::string text, std::string file)
    : text_(std::move(text)), file_(std::move(file)), key_(key_of(text_)) {}

Secret Secret::random() {
  start_sodium();
  Signature bytes;
  ::randombytes_buf(bytes.data(), bytes.size());
  return Secret(hexadecimal(bytes));
}

Secret::Signature Secret::sign(std::string_view message) const {
  Signature signature;
  ::crypto_auth(signature.data(), reinterpret_cast<const unsigned char*>(message.data()),
                message.size(), key_.data());
  return signature;
}

Secret Secret::derive(std::string_view tag) const {
  return Secret(hexadecimal(sign(fmt::format("secret for {}", tag))), file_);
}

}  // namespace muster
