// Takes some top-level fields out of JSON Lines, into columns, with no object made for a row.
//
// It takes only lines that every JSON parser reads alike: an object in strict JSON and valid UTF-8,
// that has each field once. It stops at any other line, and `json_rows.py` decides about that.
#pragma once

#include <string>
#include <vector>

#include "base/utf8.h"

namespace raytok {

class JsonLines {
 public:
  enum Kind : u8 { kString = 1, kNull = 2, kInteger = 4, kOther = 8 };

  // A string is unescaped, a null is empty, and any other value is as the line has it.
  struct Column {
    std::string name;
    Buffer<u8> bytes;
    Buffer<i64> ends;
    Buffer<u8> kinds;
  };

  // The first field is the text, a string or null. If `may_hold_chats`, a text that begins like a
  // list of objects is not taken either.
  JsonLines(const std::vector<std::string>& names, bool may_hold_chats)
      : columns(names.size()), may_hold_chats_(may_hold_chats) {
    for (size_t i = 0; i < names.size(); ++i) {
      columns[i].name = names[i];
      columns[i].ends.push(0);
    }
  }

  JsonLines(const JsonLines&) = delete;
  JsonLines(JsonLines&&) = default;
  JsonLines& operator=(const JsonLines&) = delete;
  JsonLines& operator=(JsonLines&&) = default;
  ~JsonLines() = default;

  // Adds the rows of some whole lines, of which the first has the number `line` + 1. Returns how
  // many bytes it took, and moves `line` past them.
  size_t scan(Bytes lines, i64& line) {
    if (lines.empty() || lines.back() != '\n') return 0;  // every loop below stops at a newline
    end_ = lines.data() + lines.size();
    for (Column& column : columns) column.bytes.room(lines.size());
    key_.resize(lines.size());
    const u8* start = lines.data();
    for (; start != end_; start = at_ + 1, ++line) {
      at_ = start;
      if (next() == '\n') continue;
      if (!row() || !is_utf8({start, at_})) break;
      for (Column& column : columns) column.ends.push(i64(column.bytes.size()));
      numbers.push(line + 1);
    }
    for (Column& column : columns) {  // the last line may have left half a row
      column.bytes.resize(column.ends[numbers.size()]);
      column.kinds.resize(numbers.size());
    }
    return start - lines.data();
  }

  std::vector<Column> columns;
  Buffer<i64> numbers;  // of each row's line

 private:
  static constexpr int kMaxDepth = 32;
  static constexpr ptrdiff_t kMaxIntegerBytes = 18;  // it fits in 64 bits
  static constexpr ptrdiff_t kMaxNumberBytes = 64;   // parsers have limits of their own

  // What a backslash and a letter stand for, or 0.
  static constexpr auto kEscaped = [] {
    std::array<u8, 256> table = {};
    for (const char* pair : {"\"\"", "\\\\", "//", "b\b", "f\f", "n\n", "r\r", "t\t"}) {
      table[u8(pair[0])] = pair[1];
    }
    return table;
  }();

  // The next byte that is not blank.
  u8 next() {
    while (*at_ == ' ' || *at_ == '\t' || *at_ == '\r') ++at_;
    return *at_;
  }

  bool pass(u8 byte) {
    if (next() != byte) return false;
    ++at_;
    return true;
  }

  bool row() {
    size_t found = 0;
    const bool is_object = object([&](std::string_view key) {
      const auto column = std::ranges::find(columns, key, &Column::name);
      if (column == columns.end()) return skip(1);
      ++found;
      return column->kinds.size() == numbers.size() && take(*column);
    });
    return is_object && next() == '\n' && found == columns.size() && is_text(columns.front());
  }

  bool is_text(const Column& column) const {
    if ((column.kinds[numbers.size()] & (kString | kNull)) == 0) return false;
    if (!may_hold_chats_) return true;
    const auto is_visible = [](u8 byte) { return byte > ' ' && byte < 0x80; };
    const u8* const end = column.bytes.end();
    const u8* const first =
        std::find_if<const u8*>(&column.bytes[column.ends[numbers.size()]], end, is_visible);
    if (first == end || *first != '[') return true;
    const u8* const second = std::find_if(first + 1, end, is_visible);
    return second == end || *second != '{';
  }

  bool take(Column& column) {
    if (pass('"')) {
      const u8* const end = string(column.bytes.end());
      if (end == nullptr) return false;
      column.bytes.set_end(end);
      column.kinds.push(kString);
      return true;
    }
    const u8* const start = at_;
    if (!skip(1)) return false;
    const bool is_integer = at_ - start <= kMaxIntegerBytes && std::all_of(start, at_, [](u8 byte) {
                              return byte == '-' || is_digit(byte);
                            });
    if (*start != 'n') column.bytes.append({start, at_});
    column.kinds.push(*start == 'n' ? kNull : is_integer ? kInteger : kOther);
    return true;
  }

  // `value(key)` reads what follows a key.
  template <class Value>
  bool object(Value value) {  // NOLINT(misc-no-recursion): `kMaxDepth` bounds it
    if (!pass('{')) return false;
    if (pass('}')) return true;
    do {
      const u8* const end = pass('"') ? string(key_.data()) : nullptr;
      if (end == nullptr || !pass(':')) return false;
      if (!value({reinterpret_cast<const char*>(key_.data()), size_t(end - key_.data())}))
        return false;
    } while (pass(','));
    return pass('}');
  }

  // Checks a value, and passes over it.
  bool skip(int depth) {  // NOLINT(misc-no-recursion)
    if (depth > kMaxDepth) return false;
    if (pass('"')) return string(key_.data()) != nullptr;
    // NOLINTNEXTLINE(misc-no-recursion)
    if (*at_ == '{') return object([&](std::string_view /*key*/) { return skip(depth + 1); });
    if (!pass('[')) return number() || word("true") || word("false") || word("null");
    if (pass(']')) return true;
    while (skip(depth + 1)) {
      if (!pass(',')) return pass(']');
    }
    return false;
  }

  bool word(std::string_view letters) {
    if (std::mismatch(letters.begin(), letters.end(), at_).first != letters.end()) return false;
    at_ += letters.size();
    return true;
  }

  static bool is_digit(u8 byte) { return byte >= '0' && byte <= '9'; }

  // It moves on only past a whole number.
  bool number() {
    const u8* at = at_ + size_t{*at_ == '-'};
    const auto digits = [&] {
      const u8* const start = at;
      while (is_digit(*at)) ++at;
      return at != start;
    };
    if (*at == '0') {
      ++at;
    } else if (!digits()) {
      return false;
    }
    if (*at == '.') {
      ++at;
      if (!digits()) return false;
    }
    if (*at == 'e' || *at == 'E') {
      at += at[1] == '+' || at[1] == '-' ? 2 : 1;
      if (!digits()) return false;
    }
    if (at - at_ > kMaxNumberBytes) return false;
    at_ = at;
    return true;
  }

  // Unescapes a string, from after its first quote. Returns the end of what it wrote, or null.
  u8* string(u8* out) {
    for (;;) {
      out = plain_blocks(out);
      while (*at_ != '"' && *at_ != '\\' && *at_ >= ' ') *out++ = *at_++;
      while (*at_ == '\\') {
        if (const u8 byte = kEscaped[at_[1]]; byte != 0) {
          *out++ = byte;
          at_ += 2;
        } else if (const u32 point = escaped_character(); point != kNoPoint) {
          store(out, utf8_bytes(point));
          out += utf8_size(point);
        } else {
          return nullptr;
        }
      }
      if (*at_ < ' ') return nullptr;
      if (*at_ == '"') {
        ++at_;
        return out;
      }
    }
  }

  // Goes on 64 bytes at a time, until a quote, a control character, a `\u`, or nearly the end.
  //
  // Source code has an escape every twenty bytes. A loop over the bits of one mask finds them with
  // no guess about where the next is, and each stretch between two is one copy of a fixed size.
  u8* plain_blocks(u8* out) {
    const u8* in = at_;
    for (const u8* const end = end_; end - in > 128;) {
      u64 special = 0;
      for (int at = 0; at < 64; at += 16) {
        const auto bytes = load<Vector>(in + at);
        special |= u64{top_bits((bytes == '"') | (bytes == '\\') | (bytes < ' '))} << at;
      }
      size_t done = 0;
      while (special != 0) {
        const size_t at = std::countr_zero(special);
        std::memcpy(out, in + done, 64);
        out += at - done;
        const u8 byte = kEscaped[in[at + 1]];
        if (in[at] != '\\' || byte == 0) {
          at_ = in + at;
          return out;
        }
        *out++ = byte;
        done = at + 2;
        special &= ~(u64{3} << at);  // in `\\` and `\"`, the second byte has a bit too
      }
      std::memcpy(out, in + done, 64);
      out += 64 - std::min<size_t>(done, 64);
      in += std::max<size_t>(done, 64);
    }
    at_ = in;
    return out;
  }

  static constexpr u32 kNoPoint = ~0U;

  // `\u00e9`, or a pair such as `\ud83c\udf0a`.
  u32 escaped_character() {
    const u32 first = unit();
    if (first >> 11 != 0xD800 >> 11) return first;
    const u32 second = first < 0xDC00 ? unit() : kNoPoint;
    return second >> 10 == 0xDC00 >> 10 ? 0x10000 + ((first & 0x3FF) << 10 | (second & 0x3FF))
                                        : kNoPoint;
  }

  u32 unit() {
    static constexpr auto kHex = [] {
      std::array<u32, 256> values;
      values.fill(kNoPoint);
      for (u32 n = 0; n < 16; ++n)
        values[u8("0123456789abcdef"[n])] = values[u8("0123456789ABCDEF"[n])] = n;
      return values;
    }();
    if (end_ - at_ <= 6 || at_[0] != '\\' || at_[1] != 'u') return kNoPoint;
    const u32 value = kHex[at_[2]] << 12 | kHex[at_[3]] << 8 | kHex[at_[4]] << 4 | kHex[at_[5]];
    if (value > 0xFFFF) return kNoPoint;
    at_ += 6;
    return value;
  }

  bool may_hold_chats_;
  const u8* at_ = nullptr;
  const u8* end_ = nullptr;
  Buffer<u8> key_;  // and each string that is passed over
};

}  // namespace raytok
