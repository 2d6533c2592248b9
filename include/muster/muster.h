#pragma once

// All of Muster. A function whose comment says "collective" must be called by all ranks, in the
// same order and from one thread. One that says "on all ranks alike" waits for no other rank, but
// the ranks drift apart unless all call it. Any other can be called by one rank alone.
//
// Later releases keep all of this working, but for what is in `muster::detail`.

#include <muster/accelerator.h>
#include <muster/accelerator_options.h>
#include <muster/activation_checkpoint.h>
#include <muster/big_model.h>
#include <muster/build_info.h>
#include <muster/data_loader.h>
#include <muster/dataset.h>
#include <muster/device_map.h>
#include <muster/empty_init.h>
#include <muster/error.h>
#include <muster/exported.h>
#include <muster/fsdp_units.h>
#include <muster/gradient_norm.h>
#include <muster/layers.h>
#include <muster/loader_options.h>
#include <muster/lora.h>
#include <muster/loss.h>
#include <muster/module_ref.h>
#include <muster/muon.h>
#include <muster/optimizer.h>
#include <muster/options.h>
#include <muster/parallel_plan.h>
#include <muster/partial_state.h>
#include <muster/pipeline.h>
#include <muster/process_group.h>
#include <muster/quantize.h>
#include <muster/run.h>
#include <muster/sampler.h>
#include <muster/schedule.h>
#include <muster/scheduler.h>
#include <muster/scope.h>
#include <muster/seed.h>
#include <muster/state.h>
#include <muster/tensor_file.h>
#include <muster/tie_weights.h>
#include <muster/tracker.h>
#include <muster/training_plan.h>
#include <muster/world.h>
