// The input of a forward pass, and the views through which ops reach each sequence's caches.
//
// A batch is a list of rows, and a row is one token of some sequence at some position. Prefill,
// decoding, verification and batches of requests differ only in which rows they list.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace draftline {

inline constexpr int kMaxRows = 512;  // in one batch
// In one batch, on a GPU with memory to spare or with offloaded experts. A prefill copies nearly
// all of those to the GPU in every pass, however many rows that has.
inline constexpr int kMaxLongRows = 2048;
inline constexpr int kMaxLogitRows = 128;  // of a batch's rows, how many may have logits
inline constexpr int kPageSize = 64;       // positions in one page of a cache

// A sequence's page table, [pages][table_columns], with a column for each Attention and AuxCache.
// Row p points at the data for positions p * kPageSize onwards. An entry is null once a sliding
// window has dropped the page. The table itself is null for rows that are not to be cached.
using PageTable = std::byte* const*;

// A sequence's recurrent state, for all layers. A recurrence cannot be stepped back, so the state
// lags behind the sequence, and the inputs since are logged. `state` holds position `from`: it is
// what row `from` starts from. An op replays the logged inputs, runs the new rows, saves the state
// at position `to`, and logs the later inputs, so that rejected drafts can be undone.
struct RecurrentView {
  std::byte* state;  // undefined while `from` is 0
  std::byte* log;    // position p is in slot p % slots
  size_t slot_bytes;
  int32_t slots;
  int32_t from;  // at most the slice's position
  int32_t to;    // from `from` to the slice's end
};

// The rows of one sequence: adjacent in the batch, and at consecutive positions.
struct SequenceSlice {
  PageTable pages;
  int32_t first_row;
  int32_t rows;
  int32_t position;  // of the first row
  RecurrentView state_view;
};

struct Row {
  PageTable pages;
  int32_t position;
};

// The counts are known to the host and fix launch shapes. The arrays are in device memory, so a
// captured graph serves every batch with the same counts. Only the host writes them.
struct ForwardBatch {
  int row_count;
  int slice_count;
  int longest_slice;  // an upper bound on any slice's rows
  const Row* rows;
  const SequenceSlice* slices;
};

// How a KV cache stores keys and values.
enum class KvType : uint8_t {
  F16,
  // Each head of each position is rotated by a Hadamard matrix, which spreads its outliers, and
  // stored as 8-bit codes with one bf16 scale. Attention reads even its own rows back from the
  // cache, and no scale is shared between positions, so it stays batch-invariant.
  Q8,
};

// A head of KvType::Q8 is rotated in blocks of this many values.
DRAFTLINE_SHARED constexpr int hadamard_block(int head_size) {
  return head_size % 128 == 0 ? 128 : head_size & -head_size;
}

// One layer's attention: its shape, its place in the page table and what each row may see.
struct Attention {
  int heads;
  int kv_heads;
  int head_size;
  int table_column;
  int table_columns;
  int window = 0;      // a row sees keys less than this far away; 0 is unlimited
  bool causal = true;  // if not, a row also sees the later rows of its slice
  KvType kv_type = KvType::F16;

  // Of one head's key, or its value, at one position.
  DRAFTLINE_SHARED size_t head_bytes() const {
    return kv_type == KvType::Q8 ? head_size + sizeof(uint16_t) : head_size * sizeof(uint16_t);
  }
  // The back end chooses the layout within a page.
  DRAFTLINE_SHARED size_t page_bytes() const {
    return size_t{2} * kv_heads * kPageSize * head_bytes();
  }
  DRAFTLINE_SHARED std::byte* page(PageTable pages, int position) const {
    return pages ? pages[static_cast<size_t>(position / kPageSize) * table_columns + table_column]
                 : nullptr;
  }
  DRAFTLINE_SHARED int first_key(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  DRAFTLINE_SHARED int last_key(int position, const SequenceSlice& slice) const {
    if (causal) return position;
    const int last = slice.position + slice.rows - 1;
    return window > 0 && last - position >= window ? position + window - 1 : last;
  }
};

// A paged cache of something other than keys and values. It has one row for every `ratio`
// positions, which the last of them writes.
struct AuxCache {
  int row_bytes;         // a multiple of 4
  int ratio = 1;         // a power of two
  int window = 0;        // a position sees rows written less than this far back; 0 is unlimited
  int table_column = 0;  // its place in the page table
  int table_columns = 0;

  DRAFTLINE_SHARED size_t page_bytes() const {
    return static_cast<size_t>(row_bytes) * (ratio < kPageSize ? kPageSize / ratio : 1);
  }
  // Row `index` covers the positions from index * ratio on. Null if its page is.
  DRAFTLINE_SHARED std::byte* row(PageTable pages, int index) const {
    const int last = (index + 1) * ratio - 1;
    std::byte* page =
        pages ? pages[static_cast<size_t>(last / kPageSize) * table_columns + table_column]
              : nullptr;
    return page ? page + static_cast<size_t>(last % kPageSize / ratio) * row_bytes : nullptr;
  }
};

// One layer's part of a RecurrentView. Sizes are multiples of 16.
struct RecurrentLayout {
  size_t state_bytes;
  size_t input_bytes;  // logged for each position
  int history;         // how many inputs before its own a row reads
  size_t state_offset = 0;
  size_t input_offset = 0;

  DRAFTLINE_SHARED std::byte* state(const RecurrentView& state_view) const {
    return state_view.state + state_offset;
  }
  DRAFTLINE_SHARED std::byte* input(const RecurrentView& state_view, int position) const {
    return state_view.log + position % state_view.slots * state_view.slot_bytes + input_offset;
  }
};

}  // namespace draftline
