// The steps of `compiler/pipeline.py`, as a chain. Each takes a segment of valid UTF-8, and hands
// the segments that it makes of it to the next.
#pragma once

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

  bool splits_special_tokens = false;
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

// A step that changes the text. A segment that it leaves as it is, it does not copy.
class Rewriter : public Step {
 public:
  Rewriter(const Tables& tables, Link link)
      : Step(link), minds_start_(tables.flag("minds_start")) {}

  void take(Bytes segment, bool is_first) final {
    source_ = segment;
    done_ = 0;
    blurs_start_ = false;
    result_.clear();
    rewrite(segment);
    if (done_ > 0) {
      result_.append(segment.subspan(done_));
      segment = result_.view();
    }
    // Whether a later piece counts as the first then depends on the reference's bookkeeping.
    if (blurs_start_ && is_first && !segment.empty()) give_up();
    pass_on(segment, 0, segment.size(), is_first);
  }

 protected:
  // Calls `replace` from left to right.
  virtual void rewrite(Bytes segment) = 0;

  void replace(size_t start, size_t stop, Bytes content) {
    if (minds_start_ && start == 0) {
      blurs_start_ = count_characters(source_.first(stop)) != 1 || count_characters(content) != 1;
    }
    if (start > done_) result_.append(between(source_, done_, start));
    u8* out = result_.room(content.size());
    for (const u8 byte : content) *out++ = byte;  // too few for a call to pay
    result_.set_end(out);
    done_ = stop;
  }

 private:
  bool minds_start_;
  bool blurs_start_ = false;
  Bytes source_;
  size_t done_ = 0;
  Buffer<u8> result_;
};

}  // namespace raytok
