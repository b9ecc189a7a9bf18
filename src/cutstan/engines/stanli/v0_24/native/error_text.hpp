// Classifies stanli's errors. Stan tells them apart by the type of the exception, but stanli passes on only the text.
#pragma once

#include <string>
#include <string_view>

namespace cutstan::stanli {

// The programs that we give to stanli start their reject() and fatal_error() texts with these.
inline constexpr char kRejectMarker[] = "reject: ";
inline constexpr char kFatalMarker[] = "fatal_error: ";

enum class ErrorKind { kRejection, kProgramError, kUnsupported };

// An unknown message is never taken for a rejection, which would silently remove a part of the posterior.
ErrorKind classify_error(const std::string& message, bool is_constructing);

// The message without the names of stanli's internal phases and without its dump of the intermediate form.
std::string clean_message(const std::string& message);

// What follows the last `marker`, or else the whole message.
std::string get_text_after(const std::string& message, std::string_view marker);

}  // namespace cutstan::stanli
