// Actors play a game, and a sharded learner trains their policy. Run it under `muster launch` on
// one machine with an even number of ranks, and give it a free port. The first half learn, and each
// has one of the others for its actor.

#include <muster/muster.h>
#include <torch/torch.h>

namespace {

constexpr std::int64_t kDoors = 4;
constexpr std::int64_t kGames = 128;
constexpr int kRounds = 60;

torch::nn::Sequential make_policy() {
  using namespace torch::nn;
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
  return Sequential(Linear(kDoors, 32), Tanh(), Linear(32, kDoors));
}

/// The prize is behind the door after the one that is lit.
void act(const muster::ProcessGroup& everyone, int learner) {
  const torch::NoGradGuard no_grad;
  torch::nn::Sequential policy = make_policy();
  for (int round = 0; round < kRounds; ++round) {
    for (const torch::Tensor& weight : policy->parameters()) {
      weight.copy_(everyone.receive(learner));
    }
    const torch::Tensor lit = torch::randint(kDoors, {kGames}, torch::kLong);
    const torch::Tensor seen = torch::one_hot(lit, kDoors).to(torch::kFloat);
    const torch::Tensor opened = policy->forward(seen).softmax(1).multinomial(1);
    const torch::Tensor won = opened.squeeze(1).eq((lit + 1) % kDoors).to(torch::kFloat);
    for (const torch::Tensor& part : {seen, opened, won}) everyone.send(part, learner);
  }
}

void learn(const muster::ProcessGroup& everyone, int learners, int port) {
  const muster::World world = muster::World::from_address(
      {.rank = everyone.rank(), .size = learners, .port = port}, {{"use_fsdp", "true"}});
  muster::Accelerator accelerator(world);

  torch::nn::Sequential policy = make_policy();
  torch::optim::Adam adam(policy->parameters(), 0.05);
  auto optimizer = accelerator.prepare(policy, adam);
  const int actor = everyone.rank() + learners;
  torch::Tensor won;
  for (int round = 0; round < kRounds; ++round) {
    for (const torch::Tensor& weight : policy->parameters()) {
      everyone.send(weight.detach().clone().cpu(), actor);
    }
    const torch::Tensor seen = everyone.receive(actor).to(accelerator.device());
    const torch::Tensor opened = everyone.receive(actor).to(accelerator.device());
    won = everyone.receive(actor).to(accelerator.device());
    const torch::Tensor chosen = policy->forward(seen).log_softmax(1).gather(1, opened).squeeze(1);
    accelerator.backward(-(chosen * (won - won.mean())).mean());
    optimizer.step();
    optimizer.zero_grad();
  }
  const torch::Tensor share = accelerator.reduce(won.mean(), muster::Reduction::kMean);
  accelerator.print("the actors win ", (100 * share).item<int>(), "% of their games");
}

}  // namespace

int main(int argc, char** argv) {
  return muster::run([&] {
    const muster::PartialState job;
    const muster::ProcessGroup everyone = job.world_group();
    if (argc != 2 || everyone.size() % 2 != 0) {
      throw muster::Error("give a free port, and start an even number of ranks");
    }
    torch::manual_seed(everyone.rank());
    const int learners = everyone.size() / 2;
    if (everyone.rank() < learners) {
      learn(everyone, learners, std::stoi(argv[1]));
    } else {
      act(everyone, everyone.rank() - learners);
    }
  });
}
