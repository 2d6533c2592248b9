#pragma once

#include <functional>

#include "base/codec.h"
#include "launcher/cli/terminal.h"

namespace muster::cli {

/// Asks questions: with menus on a terminal, and else a line at a time. An empty answer takes the
/// proposal. Throws if the input ends.
class Prompter {
 public:
  Prompter();

  std::size_t choose(const std::string& question, const std::vector<Choice>& choices,
                     std::size_t proposal);
  /// Asks again for as long as `check` throws an `Error`.
  std::string ask(const std::string& question, const std::string& proposal,
                  const std::function<void(const std::string&)>& check);
  /// The same for several questions, which `ask` asks.
  static void repeat_while_refused(const std::function<void()>& ask,
                                   const std::function<void()>& check);

 private:
  std::size_t choose_by_keys(const std::string& question, const std::vector<Choice>& choices,
                             std::size_t selected);
  std::string read_line();
  std::string edit_line();

  std::optional<Terminal> terminal_;
};

}  // namespace muster::cli
