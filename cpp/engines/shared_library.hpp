// A shared library that stays loaded for the life of the process, as threads keep autodiff stacks inside it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace cutstan {

class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <typename Pointer>
  void load_symbol(const char* name, Pointer& pointer) const {
    void* address = dlsym(handle_, name);
    if (!address) throw std::runtime_error(dlerror());
    pointer = reinterpret_cast<Pointer>(address);
  }

 private:
  void* handle_;
};

}  // namespace cutstan
