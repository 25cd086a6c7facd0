#include "tools/harness/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "reference/core/error.h"
#include "tools/harness/protocol.h"

namespace karat {
namespace {

template <class Step>
bool repeat_until_done(size_t bytes, const Step& step) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(step(done));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

/// Spawns, because a fork would inherit OpenMP's state.
Child spawn_child(Names command, int memory_file) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail("cannot open a socket: {}", std::strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  std::vector<int> to_close = {ends[1]};
  for (const auto& [file, place] :
       {std::pair(ends[1], protocol::kSocket), {memory_file, protocol::kMemory}}) {
    if (file < 0) continue;
    // A copy with a high number, so that moving one file into place cannot close the other.
    to_close.push_back(fcntl(file, F_DUPFD_CLOEXEC, 10));
    posix_spawn_file_actions_adddup2(&actions, to_close.back(), place);
  }
  // A kernel's prints stay out of results.
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);

  // Ctrl-C, `timeout` and batch systems signal every process of a job. The child holds them off until it has
  // come to ignore them.
  sigset_t stops;
  sigemptyset(&stops);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&stops, signal);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &stops);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t pid = -1;
  const int status = posix_spawnp(&pid, command[0].c_str(), &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  for (const int file : to_close) close(file);
  if (status != 0) {
    close(ends[0]);
    fail("cannot start {}: {}", command[0], std::strerror(status));
  }
  return {pid, ends[0]};
}

bool receive(int socket, void* data, size_t bytes) {
  return repeat_until_done(
      bytes, [&](size_t done) { return recv(socket, static_cast<char*>(data) + done, bytes - done, 0); });
}

bool transmit(int socket, const void* data, size_t bytes) {
  return repeat_until_done(bytes, [&](size_t done) {
    return send(socket, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
  });
}

}  // namespace karat
