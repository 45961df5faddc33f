// The steps of `compiler/pipeline.py`, as a chain. Each takes a segment of valid UTF-8, and hands
// the segments that it makes of it to the next.
#pragma once

#include <numeric>

#include "base/tables.h"
#include "base/utf8.h"

namespace raytok {

class Stage {
 public:
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  // The segment is never empty. `is_first` if it starts where its document does.
  virtual void take(Bytes segment, bool is_first) = 0;
};

// The end of a chain. An id that a step has settled goes straight there.
class Sink : public Stage {
 public:
  virtual void take_id(u32 id) = 0;
  virtual void take_added(u32 id, Bytes /*text*/) { take_id(id); }

  bool splits_special_tokens = false;
  bool wants_origins = false;
};

struct Link {
  Stage& next;
  Sink& sink;
};

class Step : public Stage {
 public:
  explicit Step(Link link) : link_(link) {}

 protected:
  void pass_on(Bytes segment, size_t start, size_t stop, bool is_first) const {
    if (start < stop) link_.next.take(between(segment, start, stop), is_first && start == 0);
  }
  Sink& sink() const { return link_.sink; }
  void give_up() const { link_.sink.take_id(kUnfinished); }

 private:
  Link link_;
};

// A step that hands on text of its own. If the sink wants to know, it notes for each byte of that
// a byte of the segment: its *origin*, whose character the reference counts it to.
class Writer : public Step {
 public:
  using Step::Step;

  // While the segment is under way. A byte that this step has not written is its own origin.
  const u8* origin(const u8* byte) const {
    const size_t at = uintptr_t(byte) - uintptr_t(result_.data());
    return at < origins_.size() ? &source_[origins_[at]] : byte;
  }

 protected:
  void begin(Bytes segment) {
    source_ = segment;
    result_.clear();
    origins_.clear();
  }

  void copy(size_t start, size_t stop) {
    result_.append(between(source_, start, stop));
    if (!sink().wants_origins) return;
    u32* const first = origins_.room(stop - start);
    std::iota(first, first + (stop - start), u32(start));
    origins_.set_end(first + (stop - start));
  }

  void write(Bytes content, size_t origin) {
    u8* out = result_.room(content.size());
    for (const u8 byte : content) *out++ = byte;  // too few for a call to pay
    result_.set_end(out);
    if (!sink().wants_origins) return;
    origins_.set_end(std::fill_n(origins_.room(content.size()), content.size(), origin));
  }

  Bytes source_;
  Buffer<u8> result_;
  Buffer<u32> origins_;
};

// A step that replaces parts of the text. A segment that it leaves as it is, it does not copy.
class Rewriter : public Writer {
 public:
  Rewriter(const Tables& tables, Link link)
      : Writer(link), minds_start_(tables.flag("minds_start")) {}

  void take(Bytes segment, bool is_first) final {
    begin(segment);
    done_ = 0;
    blurs_start_ = false;
    rewrite(segment);
    if (done_ > 0) {
      copy(done_, segment.size());
      segment = result_.view();
    }
    // Whether a later piece counts as the first then depends on the reference's bookkeeping.
    if (blurs_start_ && is_first && !segment.empty()) give_up();
    pass_on(segment, 0, segment.size(), is_first);
  }

 protected:
  // Calls `replace` from left to right.
  virtual void rewrite(Bytes segment) = 0;

  // All the content comes from the last character that it replaces.
  void replace(size_t start, size_t stop, Bytes content) {
    if (minds_start_ && start == 0) {
      blurs_start_ = count_characters(source_.first(stop)) != 1 || count_characters(content) != 1;
    }
    if (start > done_) copy(done_, start);
    write(content, stop - 1);
    done_ = stop;
  }

  // New characters are paired with old ones in order. `taken(i)` is how many old ones the i-th uses
  // up. It comes from the first of those, or with none, from the last that was used.
  template <class Taken>
  void replace(size_t start, size_t stop, Bytes content, Taken taken) {
    replace(start, stop, content);
    if (!sink().wants_origins) return;
    u32* out = origins_.end() - content.size();
    for (size_t index = 0; out != origins_.end(); ++index) {
      const size_t count = taken(index);
      if (count == 0 && start == 0) return give_up();
      const size_t size = read_character(content, content.size() - (origins_.end() - out)).size;
      out = std::fill_n(out, size, count == 0 ? start - 1 : start);
      for (size_t n = 0; n < count; ++n) start += read_character(source_, start).size;
    }
  }

 private:
  bool minds_start_;
  bool blurs_start_ = false;
  size_t done_ = 0;
};

}  // namespace raytok
