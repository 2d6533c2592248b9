#include "launcher/reception.h"
#include "settings/table.h"

#include <fcntl.h>
#include <fmt/ranges.h>

namespace muster::launcher {

Reception::Reception(Descriptor listener, Seconds timeout)
    : listener_(std::move(listener)), timeout_(timeout) {
  ::fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
}

void Reception::watch(Events& events) const {
  events.wake_for(listener_.get());
  for (const Link& link : silent_) events.wake_for(link.socket().get());
}

std::vector<Reception::Guest> Reception::take_guests() {
  // A launcher speaks at once, so those that are silent longest are the least likely to be one.
  constexpr std::size_t kMostSilent = 128;
  // One for each call, so that each is read before it can be pushed out.
  if (Descriptor socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    silent_.emplace_back(std::move(socket), timeout_);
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
  if (silent_.size() > kMostSilent) silent_.pop_front();
  return guests;
}

std::string disagreement(const Hello& own, const Hello& guest) {
  std::vector<std::string> differences;
  const auto compare = [&](const std::string& name, const std::string& ours,
                           const std::string& theirs) {
    if (ours == theirs) return;
    differences.push_back(fmt::format("{} is '{}' on machine 0 ({}), but '{}' on machine {} ({})",
                                      name, ours, own.host, theirs, guest.seat, guest.host));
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
