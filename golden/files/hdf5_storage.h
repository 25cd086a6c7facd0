// How an HDF5 dataset's elements are stored: filters, chunks and virtual sources. For hdf5_file.cpp.
#pragma once

#include <hdf5.h>

#include <string>

#include "reference/core/error.h"

namespace karat::hdf5 {

/// The cause of the library's last failure, with the remedy if one is known.
std::string last_error();

template <class Result>
Result checked(Result result) {
  if (result < 0) throw Error(last_error());
  return result;
}

/// Adds LZF to the library's own filters.
void register_filters();

/// Reads a whole dataset as `type`. Throws an Error where the library would make elements up.
void read_elements(hid_t dataset, hid_t type, void* elements);

}  // namespace karat::hdf5
