#include "launcher/plan/hostfile.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>
#include <sstream>

#include "base/fail.h"
#include "base/network.h"
#include "base/settings.h"
#include "base/text.h"

namespace muster::launcher {
namespace {

/// `in_block` says whether a `/*` is open, before and after.
std::string without_comments(std::string_view line, bool& in_block) {
  std::string kept;
  while (!line.empty()) {
    if (line.starts_with(in_block ? "*/" : "/*")) {
      in_block = !in_block;
      kept += ' ';
      line.remove_prefix(2);
      continue;
    }
    if (!in_block && (line.starts_with('#') || line.starts_with("//"))) break;
    if (!in_block) kept += line.front();
    line.remove_prefix(1);
  }
  return std::string(trimmed(kept));
}

int host_number(const std::string& key, const std::string& text, int lowest, int highest) try {
  return parse_number(text, lowest, highest);
} catch (const Error& error) {
  fail("{} is '{}': {}", key, text, error.what());
}

void set_user(Host& host, const std::string& user) {
  // mpirun would drop any other, or take it for the machine.
  static const std::regex form(R"([[:alnum:]][\w-]*)");
  if (!std::regex_match(user, form)) {
    fail("Open MPI cannot take the user name '{}'; give it as the User in ~/.ssh/config", user);
  }
  if (host.name.find('@') != std::string::npos) fail("it names the user twice");
  host.name = user + "@" + host.name;
}

void set_slots(Host& host, const std::string& text) {
  if (host.slots) fail("it gives the number of slots twice");
  host.slots = host_number("slots", text, 0, kMaxProcesses);
  // As in Open MPI, slots that come second raise the limit.
  if (host.max_slots) host.max_slots = std::max(host.max_slots, host.slots);
}

void set_host_key(Host& host, const std::string& key, const std::string& value) {
  static const std::regex slots("slots|cpu|count");
  static const std::regex max_slots("max_(slots|cpu|count)|(slots|cpu|count)_max");
  if (std::regex_match(key, slots)) {
    set_slots(host, value);
  } else if (std::regex_match(key, max_slots)) {
    host.max_slots = host_number(key, value, host.slots.value_or(0), kMaxProcesses);
  } else if (key == "port") {
    host.port = host_number(key, value, 1, 65535);
  } else if (key == "username" || key == "user_name") {
    set_user(host, value);
  } else {
    fail("'{}' is none of slots, max_slots, port and username", key);
  }
}

/// Throws without naming the place.
Host parse_host_line(const std::string& line) {
  constexpr std::size_t kLongestLine = 1000;
  // The first kind of name is an IPv6 address.
  static const std::regex start(R"((?:([^@\s]+)@)?(?:((?:[[:xdigit:]]*:){2,}[[:xdigit:]]+))"
                                R"(|(\w[\w.-]*)(?::(\d+))?)(?=\s|$))");
  static const std::regex pair(R"(\s+([\w-]+)\s*=\s*([^\s=]+))");
  std::smatch parts;
  auto rest = line.begin();
  const auto take = [&](const std::regex& form) {
    if (line.size() > kLongestLine ||
        !std::regex_search(rest, line.end(), parts, form, std::regex_constants::match_continuous)) {
      fail("expected NAME:N, or NAME and any of slots=N, max_slots=N, port=N and username=USER");
    }
    rest = parts[0].second;
  };
  take(start);
  Host host{.name = parts[2].str() + parts[3].str()};
  if (parts[1].matched) set_user(host, parts[1].str());
  if (parts[4].matched) set_slots(host, parts[4].str());
  while (rest != line.end()) {
    take(pair);
    set_host_key(host, lower_snake(parts[1].str()), parts[2].str());
  }
  if (!host.slots) host.slots = host.max_slots;
  return host;
}

/// The machines of a file, in the order of their first lines.
class HostList {
 public:
  void read(const std::string& line) {
    if (line.starts_with('^')) {
      excluded_.insert(machine_of(parse_host_line(line.substr(1))));
      return;
    }
    const Host host = parse_host_line(line);
    if (host.slots == 0) return;
    const auto [known, is_new] = places_.try_emplace(machine_of(host), hosts_.size());
    if (is_new) {
      hosts_.push_back(host);
    } else {
      merge(hosts_[known->second], host);
    }
  }

  std::vector<Host> take() {
    std::erase_if(hosts_, [&](const Host& host) { return excluded_.contains(machine_of(host)); });
    return std::move(hosts_);
  }

 private:
  std::string machine_of(const Host& host) const {
    const std::string name = host.without_user();
    return name == "localhost" || name == kLoopback ? own_name_ : name;
  }

  static void merge(Host& known, const Host& again) {
    const auto user_of = [](const Host& host) {
      return host.name.substr(0, host.name.find('@') + 1);
    };
    if (user_of(known).empty()) known.name.insert(0, user_of(again));
    if (!known.port) known.port = again.port;
    if ((again.port && again.port != known.port) ||
        (!user_of(again).empty() && user_of(again) != user_of(known))) {
      fail(
          "an earlier line gives this machine another user or port, and Open MPI would use only "
          "one; give each a name of its own in ~/.ssh/config");
    }
    known.slots = known.slots.value_or(1) + again.slots.value_or(1);
    if (known.slots > kMaxProcesses) fail("its slots add up to more than {}", kMaxProcesses);
    if (again.max_slots) known.max_slots = again.max_slots;
    if (known.max_slots) known.max_slots = std::max(known.max_slots, known.slots);
  }

  std::string own_name_ = host_name();
  std::vector<Host> hosts_;
  std::map<std::string, std::size_t> places_;
  std::set<std::string> excluded_;
};

}  // namespace

std::vector<Host> read_hostfile(const std::filesystem::path& file) {
  std::istringstream stream(read_text_file(file, "hostfile", 4096));
  HostList list;
  bool in_block = false;
  int number = 0;
  for (std::string line; std::getline(stream, line);) {
    ++number;
    line = without_comments(line, in_block);
    try {
      if (!line.empty()) list.read(line);
    } catch (const Error& error) {
      fail("{}, line {}: '{:.80}': {}", file.string(), number, line, error.what());
    }
  }
  if (in_block) fail("the hostfile {} has a /* with no */ after it", file.string());
  std::vector<Host> hosts = list.take();
  if (hosts.empty()) fail("the hostfile {} names no machine; list one on each line", file.string());
  return hosts;
}

std::string print_hostfile(const std::vector<Host>& hosts) {
  std::string text;
  for (const Host& host : hosts) {
    text += fmt::format("{} slots={}", host.name, host.slots.value());
    if (host.port) text += fmt::format(" port={}", *host.port);
    text += '\n';
  }
  return text;
}

}  // namespace muster::launcher
