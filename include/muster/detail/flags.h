#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace muster::detail {

/// `--a_b=c_d` becomes `--a-b=c_d`, so that every long flag is accepted in both spellings.
inline std::string with_dashes(std::string argument) {
  if (argument.starts_with("--")) {
    std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  return argument;
}

/// The arguments in the form that `CLI::App::parse` takes: last first.
inline std::vector<std::string> for_parser(std::vector<std::string> arguments) {
  std::ranges::transform(arguments, arguments.begin(), with_dashes);
  std::ranges::reverse(arguments);
  return arguments;
}

}  // namespace muster::detail
