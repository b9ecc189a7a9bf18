// The calling thread's copy of a shared library's thread-local variables.
#pragma once

#include <vector>

namespace cutstan {

// The addresses of its pointer-sized slots, in the same order on every thread. `symbol` is any address in the library.
std::vector<void**> get_tls_slots(const void* symbol);

}  // namespace cutstan
