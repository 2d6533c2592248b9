/* Fits a line from C. Each rank has points of its own, and works out its own gradient.
 * Run it alone or under `muster launch`, with a folder for checkpoints. */

#include <ATen/dlpack.h>
#include <muster/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(MusterStatus status) {
  if (status == MUSTER_OK) return;
  fprintf(stderr, "%s\n", muster_last_error());
  exit(1);
}

static DLManagedTensor vector_of(float* data, int64_t* length) {
  const DLManagedTensor tensor = {.dl_tensor = {.data = data,
                                                .device = {kDLCPU, 0},
                                                .ndim = 1,
                                                .dtype = {kDLFloat, 32, 1},
                                                .shape = length}};
  return tensor;
}

/* Of the squared error at x, where the true line is 3 x - 1. */
static void find_gradient(const float* line, float x, float* gradient) {
  const float error = (line[0] * x) + line[1] - ((3 * x) - 1);
  gradient[0] = 2 * error * x;
  gradient[1] = 2 * error;
}

int main(int argc, char** argv) {
  const char* folder = argc > 1 ? argv[1] : "checkpoints";
  int64_t length = 2;
  float line[2] = {0, 0};
  float gradient[2];
  DLManagedTensor weights = vector_of(line, &length);
  DLManagedTensor gradients = vector_of(gradient, &length);

  MusterAccelerator* accelerator;
  MusterModel* model;
  check(muster_create(&accelerator));
  check(muster_prepare_tensors(accelerator, (DLManagedTensor*[]){&weights}, 1, &model));
  check(muster_set_optimizer(model, "sgd", 0.2, 0));

  MusterGroup* readers;
  int rank;
  int ranks;
  int64_t first;
  check(muster_data_parallel_group(accelerator, &readers));
  check(muster_group_place(readers, &rank, &ranks));
  check(muster_load_state(accelerator, folder, &first));

  for (int64_t step = first < 0 ? 0 : first; step < 200; ++step) {
    find_gradient(line, ((float)(((step * ranks) + rank) % 5) / 2) - 1, gradient);
    check(muster_add_gradients(model, (DLManagedTensor*[]){&gradients}, 1));
    check(muster_step(model));
  }

  if (first < 0) check(muster_save_state(accelerator, folder));
  printf("rank %d, from step %d: %.3f x + %.3f\n", rank, (int)first, line[0], line[1]);
  muster_destroy(accelerator);
  return 0;
}
