// Starts a process that talks to this one over a socket.
#pragma once

#include <sys/types.h>

#include "reference/core/text.h"

namespace karat {

struct Child {
  pid_t pid = -1;
  int socket = -1;
};

/// The child finds the socket at protocol::kSocket, and any `memory_file` at protocol::kMemory. Throws Error.
Child spawn_child(Names command, int memory_file = -1);

/// These return false if the other side has gone.
bool receive(int socket, void* data, size_t bytes);
bool transmit(int socket, const void* data, size_t bytes);

}  // namespace karat
