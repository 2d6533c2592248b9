#pragma once

#include <array>
#include <string>
#include <string_view>

namespace muster {

/// What the processes of a job prove to each other. See Note [Who can join].
class Secret {
 public:
  using Signature = std::array<unsigned char, 32>;

  /// `file` is where the text came from, if from any.
  explicit Secret(std::string text, std::string file = "");
  static Secret random();

  const std::string& text() const { return text_; }
  const std::string& file() const { return file_; }
  /// Only a holder of the secret can compute it, and it tells nothing about the secret.
  Signature sign(std::string_view message) const;
  /// Another secret, on which all holders of this one agree, and which does not give this one away.
  Secret derive(std::string_view tag) const;

 private:
  std::string text_;
  std::string file_;
  Signature key_;
};

}  // namespace muster
