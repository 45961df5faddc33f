// Some segments in one run of bytes, small enough to stay in the CPU's caches while it is encoded.
//
// What is not text is a *mark*: a byte that UTF-8 never has, and perhaps continuation bytes. A
// splitter takes a mark for one character, which is always a chunk of its own.
#pragma once

#include "models/model.h"

namespace raytok {

constexpr u8 kMark = 0xFF;

class Window final : public Sink {
 public:
  // A mark's kind is told by its size.
  static constexpr u32 kSegmentEndBytes = 1;
  static constexpr u32 kDocumentEndBytes = 2;
  static constexpr u32 kIdBytes = 5;

  static constexpr size_t kMaxBytes = size_t{1} << 30;
  static constexpr size_t kPadding = 128;  // of zeros, before the text and after it

  Window() { std::fill_n(bytes_.resize(kPadding), kPadding, 0); }

  void take(Bytes segment, bool /*is_first*/) override {
    if (size() + segment.size() > kMaxBytes) throw TooLong();
    end_segment();
    bytes_.append(segment);
    is_in_segment_ = true;
  }

  void take_id(u32 id) override {
    u64 bytes = 0x80808080;
    for (int i = 0; i < 4; ++i) bytes |= (id >> 6 * i & 63) << 8 * i;
    mark(bytes, kIdBytes);
  }

  static u32 id_in(const u8* mark) {
    return (mark[1] & 63) | (mark[2] & 63) << 6 | (mark[3] & 63) << 12 | (mark[4] & 63) << 18;
  }

  void end_document() { mark(0x80, kDocumentEndBytes); }

  size_t size() const { return bytes_.size() - kPadding; }

  // It ends in a mark, and is padded.
  Bytes close() {
    if (size() > kMaxBytes) throw TooLong();
    end_segment();
    std::fill_n(bytes_.room(kPadding), kPadding, 0);
    return bytes_.view().subspan(kPadding);
  }

  void clear() { bytes_.resize(kPadding); }

 private:
  void end_segment() {
    if (is_in_segment_) mark(0, kSegmentEndBytes);
  }

  void mark(u64 continuation, u32 size) {
    store(bytes_.room(size), continuation << 8 | kMark);
    bytes_.set_end(bytes_.end() + size);
    is_in_segment_ = false;
  }

  Buffer<u8> bytes_;
  bool is_in_segment_ = false;
};

}  // namespace raytok
