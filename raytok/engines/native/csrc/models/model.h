// A model takes many pieces, and has all their ids ready after `finish`.
#pragma once

#include <stdexcept>

#include "steps/step.h"

namespace raytok {

// There is more text between two safe cuts than positions of 32 bits can count.
struct TooLong : std::runtime_error {
  TooLong() : std::runtime_error("the text goes on too long with no place to cut it") {}
};

// The ids of one piece.
struct Run {
  u32 first;
  u32 count;
};

// The bytes of a piece that one token stands for.
struct Span {
  u32 start;
  u32 stop;
};

// A piece that it takes always lies in a `Buffer`, so a model may read a little past its end.
class Model : public Sink {
 public:
  explicit Model(const Tables& tables) : sizes_(tables.get<u32>("sizes")) {}

  void take_id(u32 id) final {
    has_given_up |= id == kUnfinished;
    *open_run(1) = id;
    close_run(ids.end() + 1);
  }

  virtual void finish() {}

  // `known` begins with the piece's ids. Gives each its span, or returns false if it cannot tell.
  virtual bool measure(Bytes piece, std::span<const u32> known, Buffer<Span>& spans) = 0;

  Buffer<u32> ids;
  Buffer<Run> runs;
  bool has_given_up = false;

 protected:
  u32* open_run(size_t most_ids) {
    if (ids.size() + most_ids > INT32_MAX) throw TooLong();
    return ids.room(most_ids);
  }

  void close_run(const u32* end) {
    runs.push({static_cast<u32>(ids.size()), static_cast<u32>(end - ids.end())});
    ids.set_end(end);
  }

  // Of the text that a token stands for, or 0 if that varies.
  size_t size_of(u32 id) const { return id < sizes_.size() ? sizes_[id] : 0; }

  // Lays tokens end to end until they fill `total` bytes. `size(id)` is called for each in turn.
  template <class Size>
  static bool lay_out(size_t total, std::span<const u32> known, Buffer<Span>& spans, Size size) {
    Span* out = spans.resize(std::min(total, known.size()));
    size_t at = 0;
    for (auto id = known.begin(); at < total && id != known.end(); ++id) {
      const size_t stop = at + size(*id);
      if (stop <= at || stop > total) return false;
      *out++ = {u32(std::exchange(at, stop)), u32(stop)};
    }
    spans.set_end(out);
    return at == total;
  }

 private:
  std::span<const u32> sizes_;
};

}  // namespace raytok
