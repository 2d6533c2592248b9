#include "settings/secret.h"

#include <fmt/ranges.h>
#include <sodium.h>

#include <utility>

#include "settings/fail.h"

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

}  // namespace

Secret::Secret(std::string text, std::string file)
    : text_(std::move(text)), file_(std::move(file)) {
  start_sodium();
}

Secret Secret::random() {
  start_sodium();
  Signature bytes;
  ::randombytes_buf(bytes.data(), bytes.size());
  return Secret(hexadecimal(bytes));
}

Secret::Signature Secret::sign(std::string_view message) const {
  std::array<unsigned char, crypto_auth_KEYBYTES> key;
  ::crypto_generichash(key.data(), key.size(), reinterpret_cast<const unsigned char*>(text_.data()),
                       text_.size(), nullptr, 0);
  Signature signature;
  ::crypto_auth(signature.data(), reinterpret_cast<const unsigned char*>(message.data()),
                message.size(), key.data());
  return signature;
}

Secret Secret::derive(std::string_view purpose) const {
  return Secret(hexadecimal(sign(fmt::format("secret for {}", purpose))), file_);
}

}  // namespace muster
