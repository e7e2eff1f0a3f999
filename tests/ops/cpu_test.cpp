// What only the CPU back end has: its options, its errors and its threads.
#include <sys/wait.h>
#include <unistd.h>

#include <string>

#include "checks.h"
#include "cpu/backend.h"

namespace draftline::test {
namespace {

void expect_error(Fault fault, std::string_view words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    return expect(error.fault() == fault && message.find(words) != std::string::npos,
                  "the wrong error: ", message);
  }
  expect(false, "no error about ", words);
}

void test_errors(const TestDevice& device) {
  Backend& backend = device.backend();
  expect_error(Fault::Argument, "'mmx' is not available", [] { cpu::make_backend({1, "mmx"}); });
  expect_error(Fault::Argument, "threads must be", [] { cpu::make_backend({-1}); });
  expect_error(Fault::Device, "1152921504606846976 bytes",
               [&] { backend.allocate(size_t{1} << 60); });
  expect_error(Fault::Unsupported, "a multiple of 32",
               [&] { Matrix(2, 40, Floats(80)).load(backend); });
}

// The bad token visits every thread's share of the rows, and the pool must work afterwards.
void test_exceptions_cross_threads(const TestDevice& device) {
  constexpr int kWidth = 256;
  Backend& backend = *device.backends.back();
  const Floats row = Random(1).normals(kWidth);
  const auto table = Matrix(1, kWidth, row).load(backend);
  const Buffer<float> x(backend, kMaxRows * kWidth);
  std::vector<int32_t> tokens(kMaxRows);
  const auto embed = [&] { backend.embed(*table, tokens.data(), kMaxRows, 1, x.data()); };
  for (int bad = 0; bad < kMaxRows; bad += 17) {
    tokens[bad] = 9;
    expect_error(Fault::Argument, "token 9 is not in a vocabulary of 1", embed);
    tokens[bad] = 0;
  }
  embed();
  for (int r = 0; r < kMaxRows; ++r) {
    expect_same_bits("x", {x.data() + r * kWidth, kWidth}, row, kWidth);
  }
}

// Python's multiprocessing forks, and the child has the pool but none of its threads.
void test_fork(const TestDevice&) {
  constexpr int kWidth = 256;
  auto backend = cpu::make_backend({3});
  const Floats x = Random(2).normals(kMaxLogitRows * kWidth);
  const auto round_trip = [&] {
    TestActivations port(*backend, kWidth);
    port.write(x.data(), kMaxLogitRows);
    return port.read(kMaxLogitRows) == x;
  };
  expect(round_trip(), "wrong before the fork");
  const pid_t child = fork();
  expect(child >= 0, "cannot fork");
  if (child == 0) {
    alarm(60);  // makes a hang a failure
    const bool right = round_trip();
    backend.reset();
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  expect(status == 0, "the child's status is ", status);
}

}  // namespace

void add_cpu_cases(Cases& cases) {
  cases.push_back({"cpu/fork", test_fork});
  cases.push_back({"cpu/errors", test_errors});
  cases.push_back({"cpu/exceptions-cross-threads", test_exceptions_cross_threads});
}

}  // namespace draftline::test
