#include "runtime/ranks/random_streams.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "core/autograd/backward_hooks.h"
#include "core/comm/agreement.h"
#include "core/mixed_seed.h"
#include "core/tensor/observer.h"
#include "core/torch/default_generators.h"
#include "core/torch/samplers.h"
#include "runtime/ranks/object_collectives.h"
#include "runtime/ranks/prepared_parameters.h"

namespace muster::detail::random_streams {
namespace {

// For the CPU, and for the rank's device.
using Seeds = std::array<std::uint64_t, 2>;
using States = std::vector<at::Tensor>;

/// The readers that were named last. One rank by itself takes the place of no others.
std::atomic<core::ProcessGroup*> latest_readers = nullptr;

/// Model-parallel ranks must go on drawing alike, whatever other jobs they are in.
std::atomic<bool> has_tied_ranks = false;

core::ProcessGroup& ranks() { return *latest_readers; }

void name_readers(core::ProcessGroup& readers) {
  if (readers.size() > 1 || latest_readers == nullptr) latest_readers = &readers;
}

/// Calls `visit(generator, index)` with the generator locked.
template <typename Visit>
void for_each_generator(const Visit& visit) {
  std::size_t index = 0;
  for (const c10::Device device : {c10::Device(c10::kCPU), ranks().device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    visit(generator, index++);
  }
}

Seeds present_seeds() {
  Seeds seeds{};
  for_each_generator(
      [&](at::Generator& each, std::size_t i) { seeds.at(i) = each.current_seed(); });
  return seeds;
}

States present_states() {
  States states;
  for_each_generator([&](at::Generator& each, std::size_t) { states.push_back(each.get_state()); });
  return states;
}

void set_states(const States& states) {
  for_each_generator([&](at::Generator& each, std::size_t i) { each.set_state(states.at(i)); });
}

at::Generator generator_with(const at::Tensor& bytes) {
  at::Generator generator = at::detail::createCPUGenerator();
  generator.set_state(bytes);
  return generator;
}

/// A model may do that before it uses any parameter.
bool drops_out(const core::OperatorCall& call) {
  if (call.name().find("dropout") == std::string_view::npos) return false;
  const auto flag = call.op().schema().argumentIndexWithName("train");
  return flag && call.arguments()[static_cast<std::size_t>(*flag)].isSameIdentity(true);
}

/// Whether it belongs to a forward pass. Copying a parameter or printing its norm does not.
bool trains(const core::OperatorCall& call) {
  if (!c10::GradMode::is_enabled()) return false;
  if (drops_out(call)) return true;
  int tensors = 0;
  bool has_parameter = false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    ++tensors;
    has_parameter |= is_prepared_parameter(tensor);
  });
  if (!has_parameter || call.needs() != core::OperatorCall::Needs::kValues) return false;
  const auto& results = call.op().schema().returns();
  const bool gives_tensor =
      !results.empty() && results.front().type()->kind() == c10::TypeKind::TensorType;
  return gives_tensor && call.name() != "aten::copy_" &&
         (tensors > 1 || call.op().hasTag(at::Tag::nondeterministic_seeded));
}

class Streams final : public core::Observer {
 public:
  /// Never destroyed: operators may still run while the process exits.
  static Streams& get() {
    static auto* const streams = new Streams;
    return *streams;
  }

  void part() {
    const std::scoped_lock lock(mutex_);
    if (kind() == Kind::kJoined || is_parted_elsewhere()) reseed();
    trial_.reset();
    is_watching_ = false;
  }

  std::shared_ptr<void> part_for_batch() {
    const std::scoped_lock lock(mutex_);
    if (kind() == Kind::kJoined) {
      States before = present_states();
      reseed();
      trial_ = {std::move(before), present_states()};
    } else if (is_parted_elsewhere()) {
      reseed();
    }
    std::shared_ptr<void> held = loops_.lock();
    if (!held) loops_ = held = std::shared_ptr<Streams>(this, std::mem_fn(&Streams::end_trial));
    return held;
  }

  void join() {
    constexpr const char* kTag = "joining the ranks' random streams";
    const std::scoped_lock lock(mutex_);
    const Seeds seeds = present_seeds();
    const Kind before = kind();
    const auto all = core::gather_numbers(ranks(), kTag,
                                          {before == Kind::kParted ? 1U : 0U, seeds[0], seeds[1]});
    States first;
    if (std::ranges::max(all[0]) > 0) {
      first = send_packed(ranks(), kTag, pack_object(present_states()), 0).take<States>();
    }
    if (before == Kind::kParted) {
      set_states(first);
      become(Kind::kJoined, seeds);
    } else if (std::ranges::count(all[1], seeds[0]) == 1 &&
               std::ranges::count(all[2], seeds[1]) == 1) {
      become(Kind::kGiven, seeds);
    }
  }

  void keep(std::uint64_t seed) {
    const std::scoped_lock lock(mutex_);
    become(Kind::kGiven, {seed, seed});
  }

  /// The kind, and then the state of the common generator if there is one.
  at::Tensor state() {
    const std::scoped_lock lock(mutex_);
    at::Tensor head = at::full({1}, static_cast<int>(kind()), at::kByte);
    if (kind() != Kind::kParted) return head;
    const std::scoped_lock drawing(common_.mutex());
    return at::cat({head, common_.get_state()});
  }

  void set_state(const at::Tensor& saved) {
    const std::scoped_lock lock(mutex_);
    const auto loaded =
        saved.defined() ? static_cast<Kind>(saved[0].item<std::uint8_t>()) : Kind::kJoined;
    if (loaded == Kind::kParted) common_ = generator_with(saved.slice(0, 1).clone());
    parted_among_.insert(&ranks().transport());
    become(loaded, present_seeds());
  }

  /// Undefined unless the streams have parted.
  at::Generator common() {
    if (core::GeneratorScope::is_open()) return {};
    const std::scoped_lock lock(mutex_);
    return kind() == Kind::kParted ? common_ : at::Generator();
  }

  void watch() {
    is_watching_ = true;
    if (any_prepared_parameter()) observe_this_thread();
  }
  bool is_done() const override { return !is_watching_ || !any_prepared_parameter(); }
  bool before(const core::OperatorCall& call) override {
    if (!core::GeneratorScope::is_open() && trains(call)) part();
    return false;
  }

 private:
  /// Checkpoints hold these numbers.
  enum class Kind : std::uint8_t { kJoined = 0, kParted = 1, kGiven = 2 };
  /// The states round a parting that may be undone.
  struct Trial {
    States before;
    States after;
  };

  Kind kind() const {
    const bool is_untouched = seedings_ == core::seedings() && seeds_ == present_seeds();
    return is_untouched ? kind_ : Kind::kJoined;
  }

  void become(Kind next, const Seeds& seeds) {
    kind_ = next;
    seeds_ = seeds;
    seedings_ = core::seedings();
    trial_.reset();
    is_watching_ = next == Kind::kJoined;
  }

  /// Two of these readers may have had one number in the job that the streams have parted for.
  bool is_parted_elsewhere() const {
    return kind() == Kind::kParted && !has_tied_ranks &&
           !parted_among_.contains(&ranks().transport());
  }

  void reseed() {
    const at::Tensor joined = present_states().front();
    if (kind() == Kind::kJoined) {
      common_ = generator_with(joined);
      parted_among_.clear();
    }
    parted_among_.insert(&ranks().transport());
    if (ranks().rank() > 0) {
      const std::uint64_t next = generator_with(joined).get<at::CPUGeneratorImpl>()->random64();
      // Added last, because the CPU's generator reads only the low half of a seed.
      const std::uint64_t seed =
          core::mixed_seed({next, present_seeds()[1]}) + static_cast<std::uint64_t>(ranks().rank());
      for_each_generator([&](at::Generator& each, std::size_t) { each.set_current_seed(seed); });
    }
    become(Kind::kParted, present_seeds());
  }

  void end_trial() {
    const std::scoped_lock lock(mutex_);
    const std::optional<Trial> trial = std::exchange(trial_, std::nullopt);
    if (!trial || core::GeneratorScope::is_open() || kind() != Kind::kParted ||
        !std::ranges::equal(trial->after, present_states(), &at::Tensor::equal)) {
      return;
    }
    set_states(trial->before);
    become(Kind::kJoined, {});
    watch();
  }

  std::mutex mutex_;
  /// It holds for as long as the next two are the process's.
  Kind kind_ = Kind::kJoined;
  Seeds seeds_{};
  std::uint64_t seedings_ = 0;
  /// Goes on from where the streams parted, so that stock loaders still shuffle alike on all ranks.
  at::Generator common_;
  std::set<const core::Transport*> parted_among_;
  std::optional<Trial> trial_;
  std::weak_ptr<void> loops_;
  std::atomic<bool> is_watching_ = false;
};

/// The process's streams, if they have anything to part from and this thread draws from them.
Streams* streams_in_use(core::ProcessGroup& readers) {
  name_readers(readers);
  if (readers.size() == 1 || core::GeneratorScope::is_open()) return nullptr;
  [[maybe_unused]] static const bool is_listening = [] {
    core::call_after_seeding([] { Streams::get().watch(); });
    core::shuffle_samplers_with([] { return Streams::get().common(); });
    return true;
  }();
  return &Streams::get();
}

}  // namespace

void part() {
  if (latest_readers != nullptr) part(ranks());
}

void part(core::ProcessGroup& readers) {
  Streams* streams = streams_in_use(readers);
  if (streams != nullptr && !core::in_backward_pass()) streams->part();
}

std::shared_ptr<void> part_for_batch(core::ProcessGroup& readers) {
  Streams* streams = streams_in_use(readers);
  return streams != nullptr ? streams->part_for_batch() : nullptr;
}

void join(core::ProcessGroup& readers) {
  if (Streams* streams = streams_in_use(readers)) {
    streams->join();
    streams->watch();
  }
}

void tie_model_parallel_ranks(core::ProcessGroup& group) {
  if (group.size() == 1 || core::GeneratorScope::is_open()) return;
  has_tied_ranks = true;
  name_readers(group.subgroup({group.rank()}));
  set_states(send_packed(group, "tying the random streams of model-parallel ranks",
                         pack_object(present_states()), 0)
                 .take<States>());
}

void keep(std::uint64_t seed) {
  if (!core::GeneratorScope::is_open()) Streams::get().keep(seed);
}

at::Tensor state(core::ProcessGroup& readers) {
  name_readers(readers);
  return Streams::get().state();
}

void set_state(core::ProcessGroup& readers, const at::Tensor& saved) {
  Streams* streams = streams_in_use(readers);
  if (streams == nullptr) return;
  streams->set_state(saved);
  if (!saved.defined()) streams->join();
  streams->watch();
}

}  // namespace muster::detail::random_streams
