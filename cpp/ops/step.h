// A step is a list of rows, each a token of some sequence at some position. Prefill, decoding,
// verification and batches of requests differ only in which rows they list.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace draftline {

inline constexpr int kMaxRows = 512;       // in one step
inline constexpr int kMaxLogitRows = 128;  // of those, how many may have logits
inline constexpr int kPageSize = 64;       // positions in one page of a cache

// A sequence's cache: entry [page * layers + layer] points at that layer's keys and values for
// positions page * kPageSize onwards. An entry is null once a sliding layer has dropped the page.
// The table itself is null for rows that are not to be cached.
using PageTable = std::byte* const*;

// The rows of one sequence: adjacent in the step, and at consecutive positions.
struct Segment {
  PageTable pages;
  int32_t first_row;
  int32_t rows;
  int32_t position;  // of the first row
};

struct Row {
  PageTable pages;
  int32_t position;
};

// The counts are known to the host and fix launch shapes. The arrays are in device memory, so a
// captured graph serves every step with the same counts. Only the host writes them.
struct Step {
  int row_count;
  int segment_count;
  int longest_segment;  // or more
  const Row* rows;
  const Segment* segments;
};

// One layer's attention: its shape, its place in the page table and what each row may see.
struct Attention {
  int heads;
  int kv_heads;
  int head_size;
  int layer;
  int layers;
  int window = 0;      // a row sees keys less than this far away; 0 is unlimited
  bool causal = true;  // if not, a row also sees the later rows of its segment

  // A page holds half-precision keys and values; their arrangement is the back end's business.
  DRAFTLINE_SHARED size_t page_bytes() const {
    return size_t{2} * kv_heads * kPageSize * head_size * sizeof(uint16_t);
  }
  DRAFTLINE_SHARED std::byte* page(PageTable pages, int position) const {
    return pages ? pages[static_cast<size_t>(position / kPageSize) * layers + layer] : nullptr;
  }
  DRAFTLINE_SHARED int first_key(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  DRAFTLINE_SHARED int last_key(int position, const Segment& segment) const {
    if (causal) return position;
    const int last = segment.position + segment.rows - 1;
    return window > 0 && last - position >= window ? position + window - 1 : last;
  }
};

}  // namespace draftline
