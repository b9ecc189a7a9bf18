// What a module's compiled library offers to cutstan. Plain C types only, as the two sides may have been built with
// different compilers and standard libraries.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A data variable, or one leaf of a tuple, in the order in which Stan's generated code reads it.
struct CutstanArray {
  const char* name;
  size_t rank;
  const size_t* shape;
  size_t size;
  const double* values;
};

enum CutstanStatus { CUTSTAN_DONE, CUTSTAN_REJECTED, CUTSTAN_BROKEN };

// Returned pointers belong to the instance, or for `message` to the thread, and last until its next call.
struct CutstanShim {
  CutstanStatus (*construct)(const CutstanArray* data, size_t count, void** instance);
  void (*destroy)(void* instance);
  size_t (*dimension)(void* instance);
  CutstanStatus (*log_density)(void* instance, const double* q, double* value, double* gradient);
  const char* (*columns)(void* instance, bool derived);  // separated by commas
  CutstanStatus (*row)(void* instance, bool derived, const double* q, uint64_t seed, const double** row);
  CutstanStatus (*unconstrain)(void* instance, const CutstanArray* values, size_t count, double* q);
  const char* (*message)();
};
