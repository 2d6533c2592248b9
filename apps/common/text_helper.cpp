#include "apps/common/text_helper.h"

#include <fmt/format.h>
#include <muster/error.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <regex>

namespace muster::apps {

using nlohmann::json;

namespace {

std::string error_reply(const std::string& cause) {
  return json{{"error", cause}}.dump(-1, ' ', false, json::error_handler_t::replace);
}

json answer_in(const std::string& line, const std::string& preface) {
  json reply = json::parse(line);
  if (reply.contains("error")) throw Error(preface + ": " + reply.at("error").get<std::string>());
  return std::move(reply.at("answer"));
}

bool is_here(const std::filesystem::path& path) {
  std::error_code absent;
  return std::filesystem::exists(path, absent);
}

bool may_be_hub_name(const std::filesystem::path& given) {
  const std::string extension = given.extension();
  return given.native().size() < 300 &&
         std::regex_match(given.native(), std::regex(R"(\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?)")) &&
         extension != ".pt2" && extension != ".pt" && extension != ".safetensors" &&
         !is_here(given);
}

}  // namespace

TextHelper::~TextHelper() {
  if (socket_ >= 0) ::close(socket_);
  if (pid_ < 0) return;
  ::kill(pid_, SIGTERM);
  while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) continue;
}

void TextHelper::start() {
  std::string program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("muster-text");
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start " + program);
  }
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) {
    ::posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  }
  std::string command = "serve";
  std::string flag = "--with-torch";
  const std::array<char*, 4> words = {program.data(), command.data(),
                                      needs_torch_ ? flag.data() : nullptr};
  pid_t pid = -1;
  const int error = ::posix_spawn(&pid, program.c_str(), &actions, nullptr, words.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  socket_ = ends[0];
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start " + program);
  }
  pid_ = pid;
}

void TextHelper::send(const json& request) try {
  const std::string line = request.dump() + "\n";
  if (socket_ < 0) start();
  for (std::string_view left = line; !left.empty();) {
    const ssize_t count = ::send(socket_, left.data(), left.size(), MSG_NOSIGNAL);
    // That it has ended shows in `receive`.
    if (count < 0 && errno != EINTR) return;
    left.remove_prefix(std::max<ssize_t>(count, 0));
  }
} catch (const json::type_error&) {
  received_ = error_reply("a flag's value is not UTF-8") + "\n";
} catch (const std::system_error& error) {
  received_ = error_reply(error.what()) + "\n";
}

std::string TextHelper::receive() {
  constexpr int kMilliseconds = 200;
  for (pollfd wait{socket_, POLLIN, 0}; !received_.ends_with('\n');) {
    if (::poll(&wait, 1, kMilliseconds) <= 0) return {};
    std::array<char, 65536> buffer;
    const ssize_t count = ::read(socket_, buffer.data(), buffer.size());
    if (count <= 0) {
      return error_reply(
          "the text helper has ended without an answer; it may have run out of memory");
    }
    received_.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return std::exchange(received_, {});
}

json TextHelper::ask(const json& request, const std::string& preface) {
  send(request);
  std::string reply;
  while (reply.empty()) reply = receive();
  return answer_in(reply, preface);
}

std::vector<json> TextHelper::ask_on_some(PartialState& job, bool asks, const json& request,
                                          const std::string& preface) {
  if (asks) send(request);
  std::string reply;
  // The ranks meet again and again, so that a long download does not reach their time-out.
  for (bool are_done = false; !are_done;) {
    if (asks && reply.empty()) reply = receive();
    are_done = std::ranges::all_of(job.gather_object(!asks || !reply.empty()), std::identity());
  }
  std::vector<json> answers;
  for (const std::string& one : job.gather_object(reply)) {
    if (!one.empty()) answers.push_back(answer_in(one, preface));
  }
  return answers;
}

json TextHelper::ask_once(PartialState& job, const json& request, const std::string& preface) {
  return ask_on_some(job, job.is_main_process(), request, preface).front();
}

json TextHelper::make_once(PartialState& job, const json& request, const std::string& preface) {
  const auto is_seen = [](const json& answer) {
    return is_here(answer.at("path").get<std::string>());
  };
  json first = ask_once(job, request, preface);
  const bool sees_first = is_seen(first);
  const std::vector<json> others =
      ask_on_some(job, !sees_first && job.is_local_main_process(), request, preface);
  for (const json& other : others) {
    if (other.at("checksum") == first.at("checksum")) continue;
    throw Error(preface + ": the machines have different versions of it; give all the same");
  }
  const auto own = std::ranges::find_if(others, is_seen);
  return sees_first || own == others.end() ? first : *own;
}

json data_file(const std::filesystem::path& file, const DataFlags& flags) {
  json described = {{"path", file.string()}, {"columns", flags.columns}};
  if (flags.format) described["format"] = *flags.format;
  if (flags.encoding) described["encoding"] = *flags.encoding;
  return described;
}

std::filesystem::path locate_model(PartialState& job, TextHelper& helper,
                                   const std::filesystem::path& given, bool with_weights) {
  if (given.empty() || !job.broadcast(may_be_hub_name(given))) return given;
  const json request = {{"do", "fetch"}, {"name", given.string()}, {"with_weights", with_weights}};
  return helper.make_once(job, request, "cannot load " + given.string())
      .at("path")
      .get<std::string>();
}

}  // namespace muster::apps
