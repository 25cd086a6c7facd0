// Signals that ask a run to stop, and those that would end it without a report.
#pragma once

#include "reference/core/error.h"

namespace karat {

/// Ctrl-C or SIGTERM came before there was a run to stop.
class Interrupted : public Error {
 public:
  Interrupted() : Error("interrupted before any case had run") {}
};

/// From here on, Ctrl-C and SIGTERM end a run after the cases in flight. Another one ends the program, unless
/// it comes within a second, as the two of `timeout` do.
void stop_on_signals();
bool was_interrupted();

}  // namespace karat
