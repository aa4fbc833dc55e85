// What the parts of the module share. Buffers cross as addresses, and a bad Error as an exception.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>

#include "blockscale/blockscale.hpp"

namespace blockscale::python {

struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(const Error& error) {
  if (error.is_bad()) throw Refusal(error.err_msg);
}

// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline void* address(uintptr_t value) { return reinterpret_cast<void*>(value); }

void bind_shortcuts(nanobind::module_& module);

}  // namespace blockscale::python
