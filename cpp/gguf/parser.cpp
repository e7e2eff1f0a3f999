#include "gguf/parser.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "core/portable.h"

namespace draftline {
namespace {

static_assert(std::endian::native == std::endian::little);

enum ValueType : uint32_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64 };

constexpr uint64_t kMaxEntries = 1 << 16;      // keys, and tensors
constexpr uint64_t kMaxArrayValues = 1 << 24;  // in all of a file's arrays together
constexpr uint64_t kMaxDimension = std::numeric_limits<int32_t>::max();

class Parser {
 public:
  Parser(const std::string& path, std::span<const std::byte> bytes) : path_(path), bytes_(bytes) {}

  GgufContents parse() {
    read_version();
    const uint64_t tensor_count = read_count("tensors");
    GgufContents contents{Metadata(path_, read_entries(read_count("keys"))), {}};
    std::vector<uint64_t> offsets;
    for (uint64_t i = 0; i < tensor_count; ++i) {
      contents.tensors.push_back(read_tensor());
      offsets.push_back(read<uint64_t>());
    }
    const uint64_t alignment = contents.metadata.integer("general.alignment", 1, 1 << 30, 32);
    if (!std::has_single_bit(alignment)) {
      refuse("general.alignment is ", alignment, ", not a power of two");
    }
    place(contents.tensors, offsets, alignment);
    return contents;
  }

 private:
  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(Fault::Format, path_, ": ", parts...);
  }

  const std::byte* take(uint64_t count) {
    if (count > bytes_.size() - cursor_) refuse("the file is cut short in ", reading_);
    return bytes_.data() + std::exchange(cursor_, cursor_ + count);
  }

  template <typename T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  std::string_view read_string() {
    const auto length = read<uint64_t>();
    return {reinterpret_cast<const char*>(take(length)), length};
  }

  std::string read_name(size_t limit) {
    const std::string_view name = read_string();
    if (name.size() > limit) refuse("a name in ", reading_, " is longer than ", limit, " bytes");
    return std::string(name);
  }

  void read_version() {
    if (bytes_.size() < 4 || std::memcmp(take(4), "GGUF", 4) != 0) refuse("not a GGUF file");
    const auto version = read<uint32_t>();
    if (version != 0 && (version & 0xffff) == 0) {
      fail(Fault::Unsupported, path_, ": big-endian GGUF files are not supported");
    }
    if (version != 2 && version != 3) {
      fail(Fault::Unsupported, path_, ": GGUF version ", version, " is not supported (2, 3 are)");
    }
  }

  uint64_t read_count(const char* what) {
    const auto count = read<uint64_t>();
    if (count > kMaxEntries) refuse("it claims ", count, " ", what, "; the limit is ", kMaxEntries);
    return count;
  }

  Metadata::Entries read_entries(uint64_t count) {
    Metadata::Entries entries;
    for (uint64_t i = 0; i < count; ++i) {
      reading_ = "the keys";
      const std::string key = read_name(65535);
      reading_ = "the key " + key;
      const auto type = read<uint32_t>();
      if (!entries.emplace(key, type == Array ? read_array() : read_scalar(type)).second) {
        refuse(reading_, " appears twice");
      }
    }
    return entries;
  }

  Value read_scalar(uint32_t type) {
    switch (type) {
      case U8:
        return int64_t{read<uint8_t>()};
      case I8:
        return int64_t{read<int8_t>()};
      case U16:
        return int64_t{read<uint16_t>()};
      case I16:
        return int64_t{read<int16_t>()};
      case U32:
        return int64_t{read<uint32_t>()};
      case I32:
        return int64_t{read<int32_t>()};
      case I64:
        return read<int64_t>();
      case U64: {
        const auto value = read<uint64_t>();
        return std::in_range<int64_t>(value) ? Value(static_cast<int64_t>(value)) : Value(value);
      }
      case F32:
        return double{read<float>()};
      case F64:
        return read<double>();
      case Bool:
        return read<uint8_t>() != 0;
      case String:
        return read_string();
      default:
        refuse(reading_, " has the unknown value type ", type);
    }
  }

  Value read_array() {
    const auto type = read<uint32_t>();
    const auto count = read<uint64_t>();
    if (type == Array) fail(Fault::Unsupported, path_, ": ", reading_, " is a nested array");
    if (count > kMaxArrayValues - array_values_) {
      refuse(reading_, " claims ", count, " values; a file's limit is ", kMaxArrayValues);
    }
    array_values_ += count;
    if (type == Bool) return read_elements<bool>(type, count);
    if (type == String) return read_elements<std::string_view>(type, count);
    if (type == F32 || type == F64) return read_elements<double>(type, count);
    return read_elements<int64_t>(type, count);
  }

  template <typename T>
  Value read_elements(uint32_t type, uint64_t count) {
    std::vector<T> values;
    for (uint64_t i = 0; i < count; ++i) {
      const Value value = read_scalar(type);
      if (!std::holds_alternative<T>(value)) refuse(reading_, " holds an integer past 2^63");
      values.push_back(std::get<T>(value));
    }
    return values;
  }

  Tensor read_tensor() {
    reading_ = "the tensor list";
    Tensor tensor;
    tensor.name = read_name(255);
    const auto rank = read<uint32_t>();
    if (rank > tensor.shape.size()) refuse("tensor ", tensor.name, " has ", rank, " dimensions");
    tensor.rank = static_cast<int>(rank);
    for (uint32_t i = 0; i < rank; ++i) {
      const auto extent = read<uint64_t>();
      if (extent == 0 || extent > kMaxDimension) {
        refuse("tensor ", tensor.name, " has a dimension of ", extent);
      }
      tensor.shape[i] = static_cast<int64_t>(extent);
    }
    const auto id = read<uint32_t>();
    const TypeInfo* type = find_type(id);
    if (!type) fail(Fault::Unsupported, path_, ": tensor ", tensor.name, " has unknown type ", id);
    if (tensor.columns() % type->block_values != 0) {
      refuse("tensor ", tensor.name, " has rows of ", tensor.columns(), " values, but ", type->name,
             " comes in blocks of ", type->block_values);
    }
    tensor.type = static_cast<DType>(id);
    return tensor;
  }

  // Saturates, so that an absurd shape fails the bounds check.
  static uint64_t byte_size(const Tensor& tensor) {
    const TypeInfo& type = type_info(tensor.type);
    uint64_t size = tensor.columns() / type.block_values * type.block_bytes;
    for (size_t i = 1; i < tensor.shape.size(); ++i) {
      if (__builtin_mul_overflow(size, tensor.shape[i], &size)) return ~uint64_t{0};
    }
    return size;
  }

  // Overlaps are refused: they are how a fork's reuse of a type id shows.
  void place(std::vector<Tensor>& tensors, const std::vector<uint64_t>& offsets,
             uint64_t alignment) const {
    const auto data =
        bytes_.subspan(std::min(round_up(cursor_, alignment), uint64_t{bytes_.size()}));
    std::vector<size_t> order(tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) { return offsets[i]; });
    uint64_t end = 0;
    for (const size_t i : order) {
      Tensor& tensor = tensors[i];
      const uint64_t size = byte_size(tensor);
      if (offsets[i] > data.size() || size > data.size() - offsets[i]) {
        refuse("the file is cut short in the data of tensor ", tensor.name);
      }
      if (offsets[i] % alignment != 0) refuse("tensor ", tensor.name, " is misaligned");
      if (offsets[i] < end) refuse("tensor ", tensor.name, " overlaps the one before it");
      tensor.data = data.subspan(offsets[i], size);
      end = offsets[i] + size;
    }
  }

  const std::string& path_;
  std::span<const std::byte> bytes_;
  uint64_t cursor_ = 0;
  uint64_t array_values_ = 0;
  std::string reading_ = "the header";
};

}  // namespace

GgufContents parse_gguf(const std::string& path, std::span<const std::byte> bytes) {
  return Parser(path, bytes).parse();
}

}  // namespace draftline
