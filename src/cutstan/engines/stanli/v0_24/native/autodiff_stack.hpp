// Gives each of our threads an autodiff stack inside stanli.
//
// Stan Math reaches its stack through a thread-local pointer, and crashes where that is null. stanli sets it
// permanently only on the thread that loaded the library, and exports no way to set it. Its BridgeStan calls install a
// temporary stack on a thread that has none, but model construction does not, and may need one. So we read the
// thread-local slots from within a print() statement, find the pointer, and keep it set for the life of the thread.
#pragma once

#include "engines/stanli/api.hpp"

namespace cutstan::stanli {

// Call once. Throws std::runtime_error, having changed nothing, if stanli does not install stacks as described.
void find_stack_pointer(const Api& api);

// Does nothing on a thread that has a stack.
void install_thread_stack(const Api& api);

// The print callback calls this first. True if the text came from the probe program.
bool notify_stack_probe();

}  // namespace cutstan::stanli
