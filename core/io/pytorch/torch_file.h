#pragma once

#include "core/io/pytorch/zip.h"
#include "core/io/stored_tensor.h"

// What Python's `torch.save` writes: a pickle that describes the tensors, and their storages.
// Since PyTorch 1.6 these are entries of a zip file; before, they followed each other.
namespace muster::core::pytorch {

/// For the zip files of `torch.save` and of TorchScript.
void require_little_endian(const InputFile& file, const ZipArchive& zip);

/// Whether its first bytes or its extension say so.
bool is_torch_file(const InputFile& file);

/// Checks every tensor against the file's size. Reads no tensor data, and executes nothing.
WeightFile read_torch_file(const std::shared_ptr<const InputFile>& file);

}  // namespace muster::core::pytorch
