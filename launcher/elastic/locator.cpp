#include "launcher/elastic/locator.h"

#include "base/fail.h"

namespace muster::launcher {
namespace {

constexpr Seconds kBetweenTries{0.05};
constexpr Seconds kTimeToConnect{0.5};
constexpr Seconds kTimeForHandshake{3};
// How long a record must stand still: if its coordinator's port is closed, and otherwise.
constexpr Seconds kStaleIfRefused{0.5};
constexpr Seconds kStale{2};

}  // namespace

Locator::Result Locator::search(Events& events, const std::optional<Address>& own) {
  events.wake_at(from_now(kBetweenTries));
  if (!own) watch_record();
  if (record_ && record_->has_ended() && known_term_ > 0 && record_->term >= known_term_) {
    return Finish{record_->status, "muster: the job has ended without this machine\n"};
  }
  if (!pending_ && Clock::now() >= next_try_) dial(own);
  if (pending_) {
    if (Result result = continue_handshake(); result.index() != 0) return result;
  }
  if (pending_) events.wake_for(pending_->socket().get());
  if (own) return {};
  // Dialling takes time.
  watch_record();
  return is_vacant() ? take_term() : Result();
}

void Locator::note_welcome(const Welcome& welcome) {
  lease_.rename(welcome.job);
  known_term_ = welcome.term;
  last_leader_ = welcome.host;
  record_.reset();
}

void Locator::watch_record() {
  const std::optional<LeaseRecord> now = lease_.read();
  if (now == record_) return;
  if (now && (!record_ || now->term != record_->term || now->port != record_->port)) {
    is_refused_ = false;
    // Whoever it was talking to has been replaced.
    if (record_) pending_.reset();
    if (record_) next_try_ = {};
  }
  record_ = now;
  changed_at_ = Clock::now();
  if (record_ && !record_->has_ended()) known_term_ = record_->term;
}

void Locator::dial(const std::optional<Address>& own) {
  next_try_ = from_now(kBetweenTries);
  if (own) {
    try_dial(own->host(), own->port());
    return;
  }
  const Settings& settings = plan_.settings;
  if (record_ && !record_->has_ended() && record_->port != 0) {
    if (try_dial(record_->host, record_->port)) return;
    is_refused_ = errno == ECONNREFUSED;
    if (record_->port == settings.main_process_port) return;
  }
  try_dial(settings.main_process_ip, settings.main_process_port);
}

bool Locator::try_dial(const std::string& host, int port) {
  place_ = fmt::format("{} port {}", host, port);
  Descriptor socket;
  try {
    socket = Address::resolve(host, port).try_connect(kTimeToConnect);
  } catch (const Error& error) {
    // A machine's name may come and go with it.
    last_try_ = fmt::format("{} ({})", place_, error.what());
    errno = EHOSTUNREACH;
    return false;
  }
  if (const int cause = errno; !socket) {
    last_try_ = fmt::format("{} ({})", place_, errno_text(cause));
    errno = cause;
    return false;
  }
  here_ = Address::local_end(socket).with_port(0);
  pending_.emplace(std::move(socket), Connection::Role::kClient, secret_, silence_limit(plan_));
  last_try_ = place_ + " (what has the port is suspended, or another program)";
  next_try_ = from_now(kTimeForHandshake);
  return true;
}

Locator::Result Locator::continue_handshake() {
  Connection& connection = pending_.value();
  if (!connection.shake_hands() && connection.loss().empty() && Clock::now() < next_try_) return {};
  Connection ended = std::move(connection);
  pending_.reset();
  next_try_ = from_now(kBetweenTries);
  if (ended.is_trusted()) return ended;
  // Where the job has been, another may have the port by now.
  const std::string cause = why_refused(ended, place_, secret_);
  if (cause.empty() || known_term_ > 0) return {};
  return Finish{1, fmt::format("muster: {}\n", cause)};
}

bool Locator::is_vacant() const {
  if (!record_ || record_->has_ended()) return plan_.machine() == 0 && !pending_;
  return Clock::now() - changed_at_ > (is_refused_ ? kStaleIfRefused : kStale) + extra_wait_;
}

Locator::Result Locator::take_term() {
  constexpr Seconds kLongestExtraWait{30};
  const bool succeeds = record_ && !record_->has_ended();
  std::optional<Term> term = listen();
  if (!term && !succeeds) {
    return Finish{1,
                  fmt::format("muster: cannot listen on {} port {}. Machine 0 must be the one at "
                              "--main-process-ip, and have --main-process-port free\n",
                              plan_.settings.main_process_ip, plan_.settings.main_process_port)};
  }
  const std::optional<std::int64_t> number = term ? lease_.take_after(record_) : std::nullopt;
  if (!number) return {};
  term->record.term = *number;
  term->record.port = Address::local_end(term->listener).port();
  if (succeeds) term->record.starts = record_->starts;
  // A new launch of all machines has its restarts anew.
  if (succeeds && !last_leader_.empty()) term->record.failures = record_->failures;
  term->predecessor = last_leader_;
  lease_.write(term->record);
  pending_.reset();
  next_try_ = {};
  extra_wait_ = std::min((2 * extra_wait_) + kStale, kLongestExtraWait);
  return std::move(*term);
}

std::optional<Locator::Term> Locator::listen() const try {
  const Settings& settings = plan_.settings;
  const bool succeeds = record_ && !record_->has_ended();
  if (plan_.machine() == 0) {
    const Address address =
        Address::for_serving(settings.main_process_ip, settings.main_process_port);
    Descriptor listener = address.try_listen();
    if (!listener && succeeds) listener = address.with_port(0).try_listen();
    if (listener) return Term{std::move(listener), {.host = settings.main_process_ip}};
  }
  if (!succeeds) return std::nullopt;
  const std::string& last = record_->host.empty() ? settings.main_process_ip : record_->host;
  const Address address = here_ ? *here_ : Address::resolve(last, 0).route_from_here();
  return Term{address.listen(), {.host = address.host()}};
} catch (const Error&) {
  return std::nullopt;  // This machine is off the network.
}

}  // namespace muster::launcher
