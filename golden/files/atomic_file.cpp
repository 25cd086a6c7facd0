#include "golden/files/atomic_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "reference/core/error.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) { check(number >= 0); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  [[nodiscard]] int number() const { return number_; }

  void write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(number_, bytes.data(), bytes.size());
      if (written < 0 && errno == EINTR) continue;
      check(written >= 0);
      bytes.remove_prefix(written);
    }
  }

 private:
  int number_;
};

/// A write past RLIMIT_FSIZE would end the process with SIGXFSZ and no message.
void check_size_limit(size_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw std::system_error(std::make_error_code(std::errc::file_too_large));
  }
}

void fill(const Descriptor& output, const fs::path& target, std::string_view bytes) {
  struct stat old{};
  if (stat(target.c_str(), &old) == 0) fchmod(output.number(), old.st_mode & 0777);
  output.write_all(bytes);
  check(fsync(output.number()) == 0);
}

/// Writes a file that gets its name only once it is whole, so that a kill leaves nothing behind. False where
/// the file system has no such files.
bool write_unnamed(const fs::path& target, const fs::path& temporary, std::string_view bytes) {
  const int number = open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (number < 0) return false;
  const Descriptor output(number);
  fill(output, target, bytes);
  const std::string self = fmt::format("/proc/self/fd/{}", number);
  return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

void replace(const fs::path& target, std::string_view bytes) {
  check_size_limit(bytes.size());
  fs::create_directories(target.parent_path());
  std::random_device random;
  const fs::path temporary =
      target.parent_path() / fmt::format(".karat-{:08x}{:08x}.tmp", random(), random());
  try {
    if (!write_unnamed(target, temporary, bytes)) {
      fill(Descriptor(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)), target, bytes);
    }
    fs::rename(temporary, target);
  } catch (const std::system_error&) {
    unlink(temporary.c_str());
    throw;
  }
}

}  // namespace

void write_atomically(const fs::path& file, std::string_view bytes) {
  try {
    if (fs::exists(file) && !fs::is_regular_file(file)) {
      Descriptor(open(file.c_str(), O_WRONLY | O_CLOEXEC)).write_all(bytes);
    } else {
      replace(fs::weakly_canonical(fs::absolute(file)), bytes);
    }
  } catch (const std::system_error& error) {
    fail("cannot write {}: {}", file.string(), error.code().message());
  }
}

}  // namespace karat
