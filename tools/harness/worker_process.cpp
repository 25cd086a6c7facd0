#include "tools/harness/worker_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>

#include "tools/harness/paths.h"

namespace karat {
namespace {

/// Loading, compiling and autotuning may take this many timeouts.
constexpr double kHostPatience = 20;

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool is_readable(int socket, int milliseconds) {
  pollfd watched = {.fd = socket, .events = POLLIN};
  return poll(&watched, 1, milliseconds) > 0;
}

bool receive(int socket, void* data, size_t bytes) {
  return TEMP_FAILURE_RETRY(recv(socket, data, bytes, MSG_WAITALL)) == static_cast<ssize_t>(bytes);
}

Names split_fields(std::string_view text) {
  Names fields;
  for (size_t end = text.find('\0'); end != std::string_view::npos; end = text.find('\0')) {
    fields.emplace_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return fields;
}

}  // namespace

WorkerProcess::~WorkerProcess() { stop(false); }

/// Spawns, because a fork would inherit OpenMP's state.
void WorkerProcess::spawn() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail("cannot open a socket: {}", std::strerror(errno));
  // Copies with high numbers, so that moving one into place cannot close the other.
  const int their_socket = fcntl(ends[1], F_DUPFD_CLOEXEC, 10);
  const int their_memory = fcntl(settings_.memory_file, F_DUPFD_CLOEXEC, 10);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, their_socket, protocol::kSocket);
  posix_spawn_file_actions_adddup2(&actions, their_memory, protocol::kMemory);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO,
                                   STDOUT_FILENO);  // a kernel's prints stay out of results

  std::string program = install_root() / "bin" / "karat-worker";
  std::string library = settings_.library;
  std::string device = std::to_string(settings_.device);
  const std::array<char*, 4> arguments = {program.data(), library.data(), device.data(), nullptr};
  pid_t pid = -1;
  const int status = posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  for (const int file : {ends[1], their_socket, their_memory}) close(file);
  if (status != 0) {
    close(ends[0]);
    fail("cannot start {}: {}", program, std::strerror(status));
  }
  pid_ = pid;
  socket_ = ends[0];
}

Names WorkerProcess::start() {
  spawn();
  const std::string library = settings_.library;
  const double deadline = seconds_now() + kHostPatience * std::max(settings_.timeout_seconds, 3.0);
  while (!is_readable(socket_, 100)) {
    if (seconds_now() > deadline) fail("backend {}: loading it hung, and the worker {}", library, stop(true));
  }
  int64_t size = 0;
  std::string text;
  if (receive(socket_, &size, sizeof size) && size > 0 && size < 1 << 24) text.resize(size);
  if (text.empty() || !receive(socket_, text.data(), text.size()))
    fail("backend {}: while loading it, the worker {}", library, stop(true));
  Names fields = split_fields(text);
  if (fields.at(0) == protocol::kReady) return fields;
  stop(true);
  if (fields[0] == protocol::kNoGpu) throw NoGpuError(fields.at(1));
  fail("backend {}: {}", library, fields.at(1));
}

bool WorkerProcess::answers_in_time(const protocol::Request& request) const {
  const double started = seconds_now();
  double last_beat = started;
  for (uint64_t heartbeat = request.heartbeat; !is_readable(socket_, 50);) {
    const double now = seconds_now();
    if (const uint64_t latest = request.heartbeat; latest != heartbeat) {
      heartbeat = latest;
      last_beat = now;
    }
    if (now - last_beat > settings_.timeout_seconds ||
        now - started > kHostPatience * settings_.timeout_seconds)
      return false;
  }
  return true;
}

std::optional<Verdict> WorkerProcess::execute(protocol::Request& request, int64_t lane_offset) {
  const std::scoped_lock lock(mutex_);
  if (pid_ >= 0 && is_readable(socket_, 0)) stop(true);  // it died while idle, which is not this case's doing
  if (pid_ < 0) start();
  request.faulted_buffer = -1;
  send(socket_, &lane_offset, sizeof lane_offset, MSG_NOSIGNAL);
  if (!answers_in_time(request)) {
    stop(true);
    return Verdict::failure(FailureKind::hang, fmt::format("the kernel did not finish (--timeout is {} s)",
                                                           settings_.timeout_seconds));
  }
  if (!receive(socket_, &lane_offset, sizeof lane_offset))
    return Verdict::failure(FailureKind::crash, "the worker " + stop(true));
  // A device fault spoils the context for good, and an error may have left the backend in any state.
  if (request.status != protocol::Status::done && request.status != protocol::Status::declined) stop(true);
  return std::nullopt;
}

std::string WorkerProcess::stop(bool by_force) {
  if (pid_ < 0) return "was not running";
  if (by_force) kill(pid_, SIGKILL);  // changes nothing for a process that is already on its way out
  close(socket_);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  pid_ = -1;
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("died of signal {} ({}){}", WTERMSIG(status), strsignal(WTERMSIG(status)),
                     WTERMSIG(status) == SIGILL ? ", which in the emulator means a misaligned access" : "");
}

}  // namespace karat
