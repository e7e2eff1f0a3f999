// Paged attention on the CPU: writing the KV cache, and dividing the kernels' work among threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace draftline::cpu {

// Stores one head's fp16 key and value at one position of a page.
void write_head(const HeadPage& layout, const uint16_t* key, const uint16_t* value, std::byte* page,
                int slot);

// Moves one position's [kv_heads][head_size] keys and values into and out of a page.
void write_slot(const Kernels& kernels, const Attention& attention, const float* keys,
                const float* values, std::byte* page, int slot);
void read_slot(const Attention& attention, const std::byte* page, int slot, uint16_t* out);

// Divides a batch's attention among threads. Spans are always computed apart and merged in order,
// so it makes no difference whether one thread takes all of a tile's spans or each takes some.
class AttentionRunner {
 public:
  AttentionRunner(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void run(Queries q, const Attention& attention, float scale, const ForwardBatch& batch,
           float* out);

 private:
  struct Piece {
    const QueryTile* tile;
    int span;
    size_t offset;  // of its partials
  };

  float* rotate(const float* q, const Attention& attention, int rows);
  void run_by_tile(size_t partial);
  void run_by_span(size_t partial);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<QueryTile> tiles_;
  std::vector<Piece> pieces_;
  std::vector<size_t> tile_offsets_;
  Scratch partials_, rotated_queries_;
};

}  // namespace draftline::cpu
