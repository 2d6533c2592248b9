#include "launcher/rendezvous/reception.h"

#include <fmt/ranges.h>

#include "base/table.h"

namespace muster::launcher {

Reception::Reception(Descriptor listener, const Secret& secret, Seconds timeout)
    : gate_(std::move(listener), secret, link_timeout(timeout)) {}

void Reception::watch(Events& events) const {
  for (const int fd : gate_.descriptors()) events.wake_for(fd);
  for (const Link& link : silent_) events.wake_for(link.socket().get());
}

std::vector<Reception::Guest> Reception::take_guests() {
  constexpr std::size_t kMaxRefused = 8;
  Gate::Arrivals arrivals = gate_.admit();
  for (Connection& connection : arrivals.trusted) silent_.emplace_back(std::move(connection));
  for (const std::string& host : arrivals.refused) {
    if (refused_.size() < kMaxRefused) refused_.insert(host);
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
