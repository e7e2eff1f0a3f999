// Measures the host's memory bandwidth, against which benchmarks compare a forward pass.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/stopwatch.h"
#include "cpu/backend.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"
#include "platform/limits.h"

namespace draftline::cpu {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr int kPieces = 128;  // together far larger than a cache

// Touches every line, in several streams at once: one alone leaves a core's bandwidth unused.
uint64_t read_piece(const std::byte* piece, int streams) {
  const size_t length = kPieceBytes / streams;
  uint64_t sum = 0;
  for (size_t at = 0; at < length; at += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      uint64_t word;
      std::memcpy(&word, piece + stream * length + at, sizeof word);
      sum += word;
    }
  }
  return sum;
}

}  // namespace

double read_bandwidth(int threads) {
  ThreadPool pool(threads > 0 ? threads : host::default_threads());
  const std::shared_ptr<std::byte> memory = WeightArena().allocate(kPieces * kPieceBytes);
  const auto piece = [&](int index) { return memory.get() + index * kPieceBytes; };
  pool.for_each(kPieces, [&](int index, int) { std::memset(piece(index), 1, kPieceBytes); });

  std::atomic<uint64_t> sink = 0;  // so that the reads are not optimized away
  double best = 0;
  for (int trial = 0; trial < 12; ++trial) {
    const Stopwatch watch;
    pool.for_each(kPieces,
                  [&](int index, int) { sink += read_piece(piece(index), 1 << trial % 4); });
    best = std::max(best, kPieces * kPieceBytes / watch.seconds());
  }
  return best;
}

}  // namespace draftline::cpu
