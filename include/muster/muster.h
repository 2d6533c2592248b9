#pragma once

#include <muster/accelerator.h>
#include <muster/accelerator_options.h>
#include <muster/activation_checkpoint.h>
#include <muster/data_loader.h>
#include <muster/empty_init.h>
#include <muster/error.h>
#include <muster/optimizer.h>
#include <muster/options.h>
#include <muster/partial_state.h>
#include <muster/run.h>
#include <muster/scheduler.h>
#include <muster/scope.h>
#include <muster/tensor_file.h>
#include <muster/tie_weights.h>
