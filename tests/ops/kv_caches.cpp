#include "kv_caches.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace draftline::test {
namespace {

// Undoes the rotation with Sylvester's matrix, whose entry (i, j) is -1 to the bits that both have.
void append_q8_head(std::span<const uint16_t> head, Floats& out) {
  const auto* codes = reinterpret_cast<const int8_t*>(head.data());
  const unsigned size = 2 * (head.size() - 1), block = std::min(1U << std::countr_zero(size), 128U);
  for (unsigned i = 0; i < size; ++i) {
    int sum = 0;
    for (unsigned j = 0; j < block; ++j) {
      sum += (std::popcount(i & j) % 2 ? -1 : 1) * codes[i / block * block + j];
    }
    out.push_back(static_cast<float>(sum / std::sqrt(block) * bfloat_to_float(head.back())));
  }
}

}  // namespace

std::vector<Place> places_from(const std::vector<int>& starts, int count) {
  std::vector<Place> places;
  for (int sequence = 0; sequence < std::ssize(starts); ++sequence) {
    for (int i = 0; i < count; ++i) places.push_back({sequence, starts[sequence] + i});
  }
  return places;
}

ForwardBatch upload_batch(Backend& backend, std::span<const Place> places, PageTable tables,
                          size_t table_size, Row* device_rows, SequenceSlice* device_slices) {
  std::vector<Row> rows;
  std::vector<SequenceSlice> slices;
  int longest = 0;
  for (const auto [sequence, position] : places) {
    const PageTable table = sequence < 0 ? nullptr : tables + sequence * table_size;
    if (rows.empty() || rows.back().pages != table || rows.back().position + 1 != position) {
      slices.push_back({table, static_cast<int32_t>(rows.size()), 0, position});
    }
    longest = std::max(longest, ++slices.back().rows);
    rows.push_back({table, position});
  }
  backend.upload(device_rows, rows.data(), std::span(rows).size_bytes());
  backend.upload(device_slices, slices.data(), std::span(slices).size_bytes());
  return {static_cast<int>(rows.size()), static_cast<int>(slices.size()), longest, device_rows,
          device_slices};
}

// Stale slots are finite in practice, which CUDA relies on. The CPU gets NaN, which shows up more.
KvCaches::KvCaches(const TestDevice& device, Backend& backend, const Attention& attention,
                   int sequences, int positions)
    : backend_(backend),
      attention_(attention),
      pages_(ceil_div(positions, kPageSize)),
      junk_(attention.page_bytes() / 2 * pages_ * sequences, device.cuda ? 0x7bff : 0xffff),
      memory_(to_device(backend, junk_)),
      rows_(backend, kMaxRows),
      slices_(backend, kMaxRows) {
  std::vector<std::byte*> tables(entry(sequences, 0));
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int index = 0; index < pages_; ++index) {
      tables[entry(sequence, index) + attention.table_column] = page(sequence, index);
    }
  }
  tables_ = to_device(backend, tables);
}

// In reverse order, so that running off the end of a page does not find the next.
std::byte* KvCaches::page(int sequence, int index) const {
  return reinterpret_cast<std::byte*>(memory_.data()) +
         attention_.page_bytes() * (sequence * pages_ + pages_ - 1 - index);
}

// Each table ends with a null page.
size_t KvCaches::entry(int sequence, int index) const {
  return static_cast<size_t>(sequence * (pages_ + 1) + index) * attention_.table_columns;
}

void KvCaches::fill_with_junk() {
  backend_.upload(memory_.data(), junk_.data(), junk_.size() * sizeof(uint16_t));
}

void KvCaches::drop_before(int sequence, int position) {
  const std::vector<std::byte*> nulls(entry(0, position / kPageSize));
  if (nulls.empty()) return;
  backend_.upload(static_cast<void*>(tables_.data() + entry(sequence, 0)),
                  static_cast<const void*>(nulls.data()), std::span(nulls).size_bytes());
}

ForwardBatch KvCaches::batch(std::span<const Place> places) {
  return upload_batch(backend_, places, tables_.data(), entry(1, 0), rows_.data(), slices_.data());
}

Floats KvCaches::read(Place place) {
  const size_t words = attention_.head_bytes() / sizeof(uint16_t);
  std::vector<uint16_t> stored(2 * attention_.kv_heads * words);
  backend_.read_cache(attention_, page(place.sequence, place.position / kPageSize),
                      place.position % kPageSize, stored.data());
  Floats values;
  for (size_t at = 0; at < stored.size(); at += words) {
    const auto head = std::span(stored).subspan(at, words);
    if (attention_.kv_type == KvType::Q8) {
      append_q8_head(head, values);
    } else {
      std::ranges::transform(head, std::back_inserter(values), half_to_float);
    }
  }
  return values;
}

}  // namespace draftline::test
