#include "engines/stanli/v0_24/native/error_text.hpp"

#include <algorithm>
#include <initializer_list>
#include <new>

namespace cutstan::stanli {
namespace {

bool contains_any(std::string_view message, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return message.find(phrase) != message.npos; });
}

// Stan Math starts its messages with the name of the function: "cholesky_decompose: ...".
bool is_from_stan_math(const std::string& message) {
  const std::size_t end = message.find_first_not_of("abcdefghijklmnopqrstuvwxyzP0123456789_");
  const std::string name = message.substr(0, end);
  return end != message.npos && (message[end] == ':' || message[end] == '(') && name != "mir" && name != "stanli";
}

}  // namespace

std::string get_text_after(const std::string& message, std::string_view marker) {
  const std::size_t position = message.rfind(marker);
  return position == message.npos ? message : message.substr(position + marker.size());
}

std::string clean_message(const std::string& message) {
  std::string text = message;
  for (const char* phase :
       {"stanli compile: ", "stanli MIR check: ", "stanli prepare_data: ", "stanli write_array: "}) {
    text = get_text_after(text, phase);
  }
  return text.substr(0, text.find(" | in: "));
}

ErrorKind classify_error(const std::string& message, bool is_constructing) {
  if (contains_any(message, {kRejectMarker})) return ErrorKind::kRejection;
  if (contains_any(message, {kFatalMarker})) return ErrorKind::kProgramError;
  if (contains_any(message, {"bad_alloc"})) throw std::bad_alloc();
  if (contains_any(message, {"unsupported", "not supported", "unknown data variable", "runtime-control"})) {
    return ErrorKind::kUnsupported;
  }
  if (contains_any(message,
                   {"index out of range", "element out of range", "slice out of range", "out of bounds", "must match",
                    "the same size", "dimension declared", "dimensions declared", "contained non-int"})) {
    return ErrorKind::kProgramError;
  }
  // At construction, a mismatch may also be a limit of stanli's own.
  if (contains_any(message, {"mismatch", "sizes differ", "differ in size", "differ in length"})) {
    return is_constructing ? ErrorKind::kUnsupported : ErrorKind::kProgramError;
  }
  // The checks of Stan Math and of declared constraints, and solvers that do not converge.
  if (contains_any(message, {"but must ", "but should ", "is not a valid", "is not positive", "not positive definite",
                             "is not symmetric", "is not lower", "Failed to integrate", "Error in function", "CVode",
                             "IDASolve", "KINSol", "number of iterations", "error estimate"})) {
    return ErrorKind::kRejection;
  }
  return !is_constructing && is_from_stan_math(clean_message(message)) ? ErrorKind::kRejection
                                                                       : ErrorKind::kUnsupported;
}

}  // namespace cutstan::stanli
