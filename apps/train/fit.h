#pragma once

#include <muster/muster.h>

#include "apps/train/arguments.h"
#include "apps/train/token_dataset.h"
#include "models/language_model.h"

namespace muster::train {

/// For the trackers, which make a folder of that name.
inline constexpr const char* kProjectName = "muster-train";

/// Trains a prepared model. Returns false if it was pre-empted, and has saved a checkpoint instead.
bool fit(Accelerator& accelerator, models::LanguageModel& model, const hub::ModelFolder& folder,
         TokenDataset dataset, std::optional<TokenDataset> held_out, const Arguments& arguments);

}  // namespace muster::train
