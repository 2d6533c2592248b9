#pragma once

#include <muster/partial_state.h>
#include <sys/types.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "apps/common/data_flags.h"

namespace muster::apps {

/// The Python process that runs Hugging Face's tokenizers and hub client. It starts with the first
/// request, and ends with this object. apps/text/muster_text/server.py has the requests.
class TextHelper {
 public:
  explicit TextHelper(bool needs_torch = false) : needs_torch_(needs_torch) {}
  TextHelper(const TextHelper&) = delete;
  TextHelper& operator=(const TextHelper&) = delete;
  ~TextHelper();

  // Each throws the helper's error, after the `preface`.

  /// On this rank alone.
  nlohmann::json ask(const nlohmann::json& request, const std::string& preface);
  /// Collective. Rank 0 asks, for however long it takes, and all get the answer.
  nlohmann::json ask_once(PartialState& job, const nlohmann::json& request,
                          const std::string& preface);
  /// Collective. The same for an answer with a `path` and its `checksum`. A machine that does not
  /// see that path makes its own.
  nlohmann::json make_once(PartialState& job, const nlohmann::json& request,
                           const std::string& preface);

 private:
  void start();
  void send(const nlohmann::json& request);
  /// Empty if it has not come within a moment.
  std::string receive();
  /// Collective. The replies of the ranks that ask.
  std::vector<nlohmann::json> ask_on_some(PartialState& job, bool asks,
                                          const nlohmann::json& request,
                                          const std::string& preface);

  bool needs_torch_;
  pid_t pid_ = -1;
  int socket_ = -1;
  std::string received_;
};

/// A file with its flags, as a request has it.
nlohmann::json data_file(const std::filesystem::path& file, const DataFlags& flags);

/// Collective. What is on this machine stays as it is. A name on the hub is downloaded, and gives
/// its folder.
std::filesystem::path locate_model(PartialState& job, TextHelper& helper,
                                   const std::filesystem::path& given, bool with_weights = true);

}  // namespace muster::apps
