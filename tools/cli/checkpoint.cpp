#include "tools/cli/checkpoint.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "golden/files/atomic_file.h"
#include "golden/files/stored_tensor.h"
#include "tools/cli/session.h"

namespace karat {
namespace {

uint32_t checksum_of(const std::string& file) {
  std::ifstream stream(file, std::ios::binary);
  uint32_t checksum = 0;
  for (std::string piece(size_t{1} << 20, '\0'); stream.read(piece.data(), std::ssize(piece)).gcount() > 0;)
    checksum = crc32_of(piece.data(), stream.gcount(), checksum);
  return checksum;
}

/// Of the contents of the kernels' and own ops' files, wherever they lie, and of the libraries' versions.
std::string fingerprint(const Backend& backend, const Options& options) {
  std::set<uint32_t> checksums;
  for (const Names& files : {backend.files(), options.own_ops}) {
    for (const std::string& file : files) checksums.insert(checksum_of(file));
  }
  uint32_t all = crc32_of(backend.versions().data(), backend.versions().size());
  for (const uint32_t checksum : checksums) all = crc32_of(&checksum, sizeof checksum, all);
  return fmt::format("{:08x}", all);
}

}  // namespace

Checkpoint::Checkpoint(const Options& options)
    : options_(options),
      file_(options.out / (options.shard_count == 1 ? "report.json"
                                                    : fmt::format("report-{}-of-{}.json", options.shard_index,
                                                                  options.shard_count))),
      lock_(open((options.out / ".lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  // Shard i locks byte i, and an unsharded run locks them all. A file system without locks is no obstacle.
  const struct flock range = {.l_type = F_WRLCK,
                              .l_whence = SEEK_SET,
                              .l_start = options.shard_index,
                              .l_len = options.shard_count == 1 ? 0 : 1};
  if (fcntl(lock_, F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES)) return;
  close(lock_);
  fail("another run is using {}; wait for it, or give this one another --out or --shard",
       options.out.string());
}

Checkpoint::~Checkpoint() { close(lock_); }

void Checkpoint::keep(Runner& runner, TaskSource& source) {
  Report& report = runner.report();
  report.fingerprint = fingerprint(runner.backend(), options_);
  if (options_.resume && exists(file_)) {
    resume(report, source);
  } else {
    std::error_code ignored;
    remove(file_, ignored);  // or, if this run were killed early, the last one would stand for it
  }
  source.checkpoint = [this, &runner, has_warned = false]() mutable {
    const std::string error = write(runner.report());
    if (!error.empty() && !std::exchange(has_warned, true))
      runner.progress().print("warning: the run goes on without a checkpoint: " + error + "\n");
  };
}

void Checkpoint::resume(Report& report, TaskSource& source) const {
  Report earlier = read_report(file_);
  if (earlier.campaign != report.campaign) {
    fail("--resume needs the options of the run in {}, which were: {}; got: {}", file_.string(),
         earlier.campaign, report.campaign);
  }
  if (earlier.fingerprint.empty()) {
    earlier.add_note(
        fmt::format("the first {} cases are from a checkpoint without a fingerprint, so the backend may have "
                    "changed since",
                    earlier.cases_done));
  } else if (earlier.fingerprint != report.fingerprint) {
    fail(
        "--resume needs the kernels of the run in {}, but the backend's contents differ: {}, its own ops or "
        "a library has changed. Leave out --resume to start afresh",
        file_.string(), report.backend);
  }
  earlier.fingerprint = report.fingerprint;
  earlier.error.clear();
  std::erase(earlier.notes, kInterruptedNote);
  report = std::move(earlier);
  source.first = report.cases_done;
  source.seconds -= report.seconds;
}

std::string Checkpoint::write(const Report& report) const {
  try {
    write_atomically(file_, to_json(report));
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void Checkpoint::finish(Report& report) {
  const std::string error = write(report);
  if (report.error.empty()) report.error = error;
}

}  // namespace karat
