// Releases Python's GIL, on a thread that may outlive the interpreter.
#pragma once

#include <Python.h>

#include <chrono>
#include <thread>

namespace cutstan {

// Before Python 3.14, a daemon thread that requests the GIL during interpreter shutdown is ended by pthread_exit.
// That unwinds through noexcept destructors, such as pybind11's gil_scoped_release, and aborts the process. This
// class blocks the thread until the process exits, as Python 3.14 does.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;

  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace cutstan
