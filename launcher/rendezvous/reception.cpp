#include "launcher/rendezvous/reception.h"

#include <fmt/ranges.h>

#include "base/table.h"
#include "base/text.h"

namespace muster::launcher {

Reception::Reception(Descriptor listener, const Secret& secret, Seconds timeout)
    : gate_(std::move(listener), secret, link_timeout(timeout)), secret_file_(secret.file()) {}

void Reception::watch(Events& events) const {
  for (const int fd : gate_.descriptors()) events.wake_for(fd);
  for (const Link& link : silent_) events.wake_for(link.socket().get());
}

std::vector<Reception::Guest> Reception::take_guests() {
  constexpr std::size_t kMaxRefused = 8;
  Gate::Arrivals arrivals = gate_.admit();
  for (Connection& connection : arrivals.trusted) silent_.emplace_back(std::move(connection));
  for (const std::string& host : arrivals.refused) {
    if (refused_.size() >= kMaxRefused || !refused_.insert(host).second) continue;
    const std::string remedy =
        secret_file_.empty() ? "" : "; if it is of this job, give it a copy of " + secret_file_;
    refusals_ += fmt::format("muster: turned away a launcher at {}: it has another secret{}\n",
                             host, printable(remedy));
  }
  std::vector<Guest> guests;
  silent_.remove_if([&](Link& link) {
    const std::optional<Message> message = link.receive();
    if (!message) return !link.loss().empty();
    if (const auto* hello = std::get_if<Hello>(&*message)) {
      guests.push_back({std::move(link), *hello});
    }
    return true;
  });
  return guests;
}

std::string why_foreign(const Hello& own, const Hello& guest) {
  if (guest.job != own.job) {
    return fmt::format("its --rdzv-id is '{}', and machine 0's is another", guest.job);
  }
  if (!own.job.empty() || guest.command == own.command) return {};
  return "its program or arguments are not machine 0's; if they differ on purpose, give all "
         "launchers one --rdzv-id";
}

void turn_away(Reception::Guest& guest, const std::string& reason) {
  guest.link.send(
      Finish{1, fmt::format("muster: the port is in use by another job, which turned this launcher "
                            "away: {}. For a job of its own, choose another --main-process-port\n",
                            reason)});
}

std::string disagreement(const Hello& own, const Hello& guest) {
  std::vector<std::string> differences;
  const auto compare = [&](const std::string& name, const std::string& ours,
                           const std::string& theirs) {
    if (ours == theirs) return;
    differences.push_back(fmt::format("{} is '{}' on machine 0 ({}), but '{}' on machine {} ({})",
                                      name, ours, own.host, theirs, guest.participant, guest.host));
  };
  compare("Muster's version", own.version, guest.version);
  for (const Setting& setting : setting_table()) {
    if (setting.is_per_machine || !guest.settings.contains(setting.name)) continue;
    compare(setting.flag(), own.settings.at(setting.name), guest.settings.at(setting.name));
  }
  if (differences.empty()) return {};
  return fmt::format("the machines disagree: {}. Give all the same", fmt::join(differences, "; "));
}

}  // namespace muster::launcher
