// A simulation that owns MPI, and trains a surrogate on two of its ranks. Run it under mpirun with
// four. It spreads heat round a ring, and the surrogate learns a cell's next value from its
// neighbourhood.

#include <muster/mpi.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <iostream>

namespace {

constexpr std::int64_t kCells = 64;
constexpr int kSteps = 300;

/// This rank's part of the ring.
class Solver {
 public:
  Solver(int rank, int ranks) : left_((rank + ranks - 1) % ranks), right_((rank + 1) % ranks) {}

  /// Collective over all ranks. Returns each cell's neighbourhood, and its next value.
  std::pair<torch::Tensor, torch::Tensor> advance() {
    heat_ += torch::randn({kCells + 2});
    auto* cells = heat_.data_ptr<float>();
    pass(cells[kCells], right_, cells[0], left_);
    pass(cells[1], left_, cells[kCells + 1], right_);
    const torch::Tensor around = heat_.unfold(0, 3, 1).clone();
    const torch::Tensor next = around.mv(torch::tensor({0.2F, 0.5F, 0.2F}));
    heat_.slice(0, 1, -1).copy_(next);
    return {around, next};
  }

 private:
  static void pass(float sent, int to, float& received, int from) {
    MPI_Sendrecv(&sent, 1, MPI_FLOAT, to, 0, &received, 1, MPI_FLOAT, from, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
  }

  int left_;
  int right_;
  torch::Tensor heat_ = torch::zeros({kCells + 2});
};

void solve_and_learn(Solver& solver, MPI_Comm learners) {
  muster::Accelerator accelerator(muster::world_from_mpi(learners, {{"use_fsdp", "true"}}));
  torch::nn::Linear surrogate(torch::nn::LinearOptions(3, 1).bias(false));
  torch::optim::SGD sgd(surrogate->parameters(), 0.1);
  auto optimizer = accelerator.prepare(surrogate, sgd);

  for (int step = 0; step < kSteps; ++step) {
    const auto [around, next] = solver.advance();
    const c10::Device device = accelerator.device();
    torch::mse_loss(surrogate(around.to(device)).squeeze(1), next.to(device)).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  const torch::Tensor stencil =
      (100 * surrogate->weight).round().flatten().to(torch::kCPU, torch::kLong);
  accelerator.print(accelerator.num_processes(), " ranks learnt the stencil ",
                    c10::IntArrayRef(stencil.data_ptr<std::int64_t>(), 3), " / 100");
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_Comm learners = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2 == 1 ? 0 : MPI_UNDEFINED, rank, &learners);
  try {
    torch::manual_seed(rank);
    Solver solver(rank, ranks);
    if (learners == MPI_COMM_NULL) {
      for (int step = 0; step < kSteps; ++step) solver.advance();
    } else {
      solve_and_learn(solver, learners);
      MPI_Comm_free(&learners);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
