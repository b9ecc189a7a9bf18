// Selects stanli's optimization passes for one construction.
//
// stanli reads its switches from the environment, which all threads share. So constructions that need the same passes
// run concurrently, and the others wait in order of arrival.
#pragma once

namespace cutstan::stanli {

struct Passes {
  bool graph = false;    // rewrites of the operation graph: vectorization, folding, common subexpressions
  bool control = false;  // compiled loops, and generated derivatives of branches

  bool operator==(const Passes&) const = default;
};

// Call once, before any construction.
void install_pass_switches();

// Call at the end of the interpreter's shutdown. If an abandoned thread is still constructing a model, the process will
// exit without running static destructors, which would free stanli's function tables under that thread.
void skip_destructors_if_constructing();

// Holds the switches at `passes` for its lifetime.
class PassSelection {
 public:
  explicit PassSelection(Passes passes);
  PassSelection(const PassSelection&) = delete;
  ~PassSelection();
};

}  // namespace cutstan::stanli
