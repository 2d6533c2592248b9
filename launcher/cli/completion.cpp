#include "launcher/cli/completion.h"

#include <fmt/ranges.h>

#include "base/fail.h"
#include "base/text.h"

namespace muster::cli {
namespace {

// Both shells call this with the words before the cursor. It answers in `kind` (words, files,
// program, arguments or none), `offers`, and `start`, the number of words before the program.
constexpr std::string_view kCommon = R"sh(
_muster_plan() {
  local command=muster flag='' word
  start=1
  for word in "$@"; do
    if [[ $word == = ]]; then
      :
    elif [[ -n $flag ]]; then
      flag=''
    elif [[ $word == -* ]]; then
      word=${word//_/-}
      if _muster_values "$word"; then flag=$word; fi
    elif [[ $command == 'muster launch' && $word != true && $word != false ]]; then
      kind=arguments
      return
    elif _muster_words "$command $word"; then
      command="$command $word"
    fi
    start=$((start + 1))
  done
  kind=words
  if [[ -n $flag ]]; then
    _muster_values "$flag"
    case $offers in files | none) kind=$offers ;; esac
    return
  fi
  _muster_words "$command"
  if [[ $current == -* ]]; then
    offers=$flags
  elif [[ $command == 'muster launch' ]]; then
    kind=program
  elif [[ $offers == files ]]; then
    kind=files
  elif [[ -z $offers ]]; then
    offers=$flags
  fi
}
)sh";

constexpr std::string_view kBash = R"sh(
_muster() {
  local current=${COMP_WORDS[COMP_CWORD]} kind offers flags start
  [[ $current != = ]] || current=''
  _muster_plan "${COMP_WORDS[@]:1:COMP_CWORD-1}"
  COMPREPLY=()
  case $kind in
    words) mapfile -t COMPREPLY < <(compgen -W "$offers" -- "${current/#--*/${current//_/-}}") ;;
    program)
      if [[ $current == */* || -z $current ]]; then
        compopt -o default 2>/dev/null
      else
        mapfile -t COMPREPLY < <(compgen -c -- "$current")
      fi
      ;;
    files | arguments) compopt -o default 2>/dev/null ;;
  esac
  return 0
}
complete -F _muster muster
)sh";

constexpr std::string_view kZsh = R"sh(
_muster() {
  local current=${words[CURRENT]} kind offers flags start
  local -a before
  before=("${(@)words[2,CURRENT-1]}")
  if [[ $current == --*=* ]]; then
    before+=("${current%%=*}")
    compset -P 1 '*='
  fi
  _muster_plan "${before[@]}"
  case $kind in
    words) compadd -M 'm:_=-' -- ${=offers} ;;
    files) _files ;;
    program | arguments)
      shift $start words
      ((CURRENT -= start))
      _normal
      ;;
  esac
}
if [[ ${funcstack[1]} == _muster ]]; then _muster "$@"; else compdef _muster muster; fi
)sh";

std::string offers_for(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  if (type == "FILE" || type == "DIR") return "files";
  const std::vector<std::string> words = split(type, '|');
  return words.size() > 1 ? fmt::to_string(fmt::join(words, " ")) : "none";
}

/// The branches of two `case` statements: what follows each command, and what follows each flag.
struct Cases {
  std::string by_command;
  std::map<std::string, std::string> by_flag;

  void add(const CLI::App& app, const std::string& path) {
    std::vector<std::string> offers;
    std::vector<std::string> flags;
    for (const CLI::Option* option : app.get_options()) {
      if (option->get_positional()) offers.push_back(offers_for(*option));
      for (const std::string& name : option->get_lnames()) {
        if (!option->get_group().empty()) flags.push_back("--" + name);
        if (option->get_items_expected_max() > 0) by_flag["--" + name] = offers_for(*option);
      }
    }
    for (const CLI::App* command : app.get_subcommands({})) {
      offers.push_back(command->get_name());
      add(*command, path + " " + command->get_name());
    }
    by_command += fmt::format("    '{}') offers='{}' flags='{}' ;;\n", path, fmt::join(offers, " "),
                              fmt::join(flags, " "));
  }
};

std::string case_function(std::string_view name, const std::string& branches) {
  return fmt::format("\n{}() {{\n  case $1 in\n{}    *) return 1 ;;\n  esac\n}}\n", name, branches);
}

}  // namespace

std::string completion_script(const CLI::App& app, const std::string& shell) {
  if (shell != "bash" && shell != "zsh") {
    fail("there is completion for bash and zsh, not {}", shell);
  }
  Cases cases;
  cases.add(app, "muster");
  std::string by_flag;
  for (const auto& [flag, offers] : cases.by_flag) {
    by_flag += fmt::format("    {}) offers={} ;;\n", flag, shell_word(offers));
  }
  return fmt::format(
      "{}# Made by: muster completion {}\n{}{}{}{}", shell == "zsh" ? "#compdef muster\n" : "",
      shell, case_function("_muster_words", cases.by_command),
      case_function("_muster_values", by_flag), kCommon, shell == "zsh" ? kZsh : kBash);
}

}  // namespace muster::cli
