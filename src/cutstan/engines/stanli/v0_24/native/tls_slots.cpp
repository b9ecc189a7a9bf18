#include "engines/stanli/v0_24/native/tls_slots.hpp"

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

#ifdef __APPLE__
#include <mach-o/getsect.h>

namespace cutstan {

std::vector<void**> get_tls_slots(const void* symbol) {
  struct Descriptor {
    void* (*address)(Descriptor*);
    unsigned long key, offset;
  };
  Dl_info library;
  if (!dladdr(symbol, &library)) return {};
  unsigned long size = 0;
  auto* descriptors = reinterpret_cast<Descriptor*>(
      getsectiondata(static_cast<const mach_header_64*>(library.dli_fbase), "__DATA", "__thread_vars", &size));
  std::vector<void**> slots;
  for (std::size_t i = 0; i < size / sizeof(Descriptor); ++i) {
    if (descriptors[i].offset % sizeof(void*) == 0) {
      slots.push_back(static_cast<void**>(descriptors[i].address(&descriptors[i])));
    }
  }
  return slots;
}

}  // namespace cutstan

#else
#include <link.h>

// The entry point of ELF's thread-local storage, given a module and an offset.
extern "C" void* __tls_get_addr(std::size_t* module_and_offset);

namespace cutstan {

std::vector<void**> get_tls_slots(const void* symbol) {
  struct Search {
    std::uintptr_t symbol;
    std::size_t module = 0, size = 0;
  } search{reinterpret_cast<std::uintptr_t>(symbol)};
  const auto visit = [](dl_phdr_info* library, std::size_t, void* state) {
    Search& search = *static_cast<Search*>(state);
    bool holds_symbol = false;
    std::size_t size = 0;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      if (segment.p_type == PT_TLS) size = segment.p_memsz;
      if (segment.p_type == PT_LOAD) {
        holds_symbol |= search.symbol - (library->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
      }
    }
    if (holds_symbol) search.module = library->dlpi_tls_modid, search.size = size;
    return static_cast<int>(holds_symbol);
  };
  dl_iterate_phdr(visit, &search);
  std::vector<void**> slots(search.size / sizeof(void*));
  std::size_t start[2] = {search.module, 0};
  for (std::size_t i = 0; i < slots.size(); ++i) slots[i] = static_cast<void**>(__tls_get_addr(start)) + i;
  return slots;
}

}  // namespace cutstan
#endif
