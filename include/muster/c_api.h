/* Muster for C, and for any language that can call it. Link libmuster.so (muster::c).
 *
 * Each function returns a status, and no exception crosses it. Those marked "collective" must be
 * called by all ranks, in the same order and from one thread. Tensors are DLPack's: those that you
 * give are only borrowed, and Muster never calls their deleters. */
#ifndef MUSTER_C_API_H
#define MUSTER_C_API_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct DLManagedTensor;

/** One rank's view of its job. */
typedef struct MusterAccelerator MusterAccelerator;
/** Some ranks that exchange tensors. */
typedef struct MusterGroup MusterGroup;
/** Prepared tensors, or a prepared model file, with an optimizer. */
typedef struct MusterModel MusterModel;

typedef enum MusterStatus {
  MUSTER_OK = 0,
  /** muster_last_error() says what, and how to mend it. */
  MUSTER_ERROR = 1,
  MUSTER_OUT_OF_MEMORY = 2
} MusterStatus;

typedef enum MusterReduction { MUSTER_SUM, MUSTER_MEAN, MUSTER_MIN, MUSTER_MAX } MusterReduction;

/** The message of this thread's last failure. It lasts until the next. */
const char* muster_last_error(void);

/** Collective. Joins the job of `muster launch`, torchrun, mpirun or srun, or else a job of one. */
MusterStatus muster_create(MusterAccelerator** accelerator);
/** Collective. For ranks of one machine, which meet at a free port of it. `settings` are lines of
 * `key = value` with the keys of a config file, or NULL. */
MusterStatus muster_create_at(int rank, int size, int port, const char* settings,
                              MusterAccelerator** accelerator);
/** Collective. For the ranks of an MPI communicator, as Fortran or MPI_Comm_c2f gives it. */
MusterStatus muster_create_from_mpi(int communicator, const char* settings,
                                    MusterAccelerator** accelerator);
/** Frees it, with its groups and models. NULL is allowed. */
void muster_destroy(MusterAccelerator* accelerator);

/** All ranks. */
MusterStatus muster_world(MusterAccelerator* accelerator, MusterGroup** group);
/** The ranks that divide the data among them: all, unless model parallelism makes some read the
 * same. */
MusterStatus muster_data_parallel_group(MusterAccelerator* accelerator, MusterGroup** group);
/** This rank's place in the group, and how many ranks that has. */
MusterStatus muster_group_place(const MusterGroup* group, int* rank, int* size);
/** Collective. The ranks that give the same `color`, ordered by `key`. */
MusterStatus muster_group_split(MusterGroup* group, int color, int key, MusterGroup** part);
/** Collective. */
MusterStatus muster_barrier(MusterGroup* group);
/** Collective, and in place. */
MusterStatus muster_all_reduce(MusterGroup* group, const struct DLManagedTensor* tensor,
                               MusterReduction reduction);
/** Collective, and in place. */
MusterStatus muster_broadcast(MusterGroup* group, const struct DLManagedTensor* tensor, int source);
/** Collective. `all` gets the ranks' tensors, joined along the first dimension. */
MusterStatus muster_all_gather(MusterGroup* group, const struct DLManagedTensor* own,
                               const struct DLManagedTensor* all);

/** Collective. Trains these tensors where they lie, starting from rank 0's values. Their memory
 * must be on the rank's device, and last as long as the accelerator. */
MusterStatus muster_prepare_tensors(MusterAccelerator* accelerator,
                                    struct DLManagedTensor* const* tensors, int count,
                                    MusterModel** model);
/** Collective. Trains a .pt2 or TorchScript file, under the strategy of the settings. */
MusterStatus muster_prepare_file(MusterAccelerator* accelerator, const char* path,
                                 MusterModel** model);
/** Collective, and once for a model. `kind` is "sgd", "adam" or "adamw". */
MusterStatus muster_set_optimizer(MusterModel* model, const char* kind, double rate,
                                  double weight_decay);
/** On all ranks alike. */
MusterStatus muster_set_rate(MusterModel* model, double rate);

/** Collective. Calls a file's `forward`, whose first result is the loss, and adds its gradients as
 * one batch. `loss` gets this rank's, and may be NULL. */
MusterStatus muster_backward(MusterModel* model, struct DLManagedTensor* const* inputs, int count,
                             double* loss);
/** Collective. The same for prepared tensors, with a gradient of this rank's for each. */
MusterStatus muster_add_gradients(MusterModel* model, struct DLManagedTensor* const* gradients,
                                  int count);
/** Collective. Updates the weights with the mean of the ranks' gradients, and clears those. Under
 * accumulation it does so after a window's last batch. */
MusterStatus muster_step(MusterModel* model);
/** Collective if the model is sharded. Calls a method of a file in evaluation mode. `result` gets
 * its first result, whose deleter you must call. */
MusterStatus muster_call(MusterModel* model, const char* method,
                         struct DLManagedTensor* const* inputs, int count,
                         struct DLManagedTensor** result);

/** Collective. Writes the weights as safetensors. */
MusterStatus muster_save_model(MusterModel* model, const char* folder);
/** Collective. Adds a checkpoint of all models and optimizers to the folder. */
MusterStatus muster_save_state(MusterAccelerator* accelerator, const char* folder);
/** Collective. Loads the newest. `step` gets its step, or -1 if there is none. */
MusterStatus muster_load_state(MusterAccelerator* accelerator, const char* folder, int64_t* step);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
