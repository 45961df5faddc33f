// Finds where in a document each of its ids came from, for one thread at a time.
//
// The ids are given, so encoding pays nothing for this, and no piece is merged twice. The text goes
// through the steps once more, which now note each byte's origin. The model divides each piece
// among the next ids by their sizes, and the ends of each token are traced back through the steps.
#pragma once

#include "base/text.h"
#include "models/kinds.h"
#include "steps/chain.h"

namespace raytok {

// How many blank characters a token begins and ends with, which `trim_offsets` takes off.
struct Blanks {
  u32 leading;
  u32 trailing;
};

// A row of `engines/alignment.py`.
struct Place {
  u32 start;  // in characters
  u32 stop;
  u32 word;  // which piece or added token
  Blanks blanks;
};

class Aligner final : public Sink {
 public:
  struct Options {
    bool split_special_tokens;
    bool counts_words;  // if not, `word` means nothing
  };

  explicit Aligner(const Tables& tables)
      : model_(make_model(tables.within("model"))),
        for_offsets_(tables, "for_offsets", *this),
        for_words_(tables, "for_words", *this),
        blanks_(tables.get<Blanks>("blanks")),
        is_blank_(tables.within("is_blank")) {
    wants_origins = true;
  }

  // Writes a place for each id. Returns false if only the reference can tell, or the ids are not
  // those of the text.
  bool align(const Text& text, std::span<const u32> ids, Options options, Place* out) {
    text_ = text.utf8(utf8_);
    if (text_.size() > kMaxBytes) return false;
    number_characters();
    splits_special_tokens = options.split_special_tokens;
    steps_ = options.counts_words ? &for_words_ : &for_offsets_;
    ids_ = ids;
    out_ = out;
    word_ = 0;
    is_sound_ = true;
    steps_->take(text_, true);
    return is_sound_ && ids_.empty();
  }

  void take(Bytes piece, bool /*is_first*/) override {
    is_sound_ = is_sound_ && piece.size() <= kMaxBytes && model_->measure(piece, ids_, spans_);
    if (!is_sound_) return;
    for (size_t index = 0; index < spans_.size(); ++index) {
      const Bytes token = between(piece, spans_[index].start, spans_[index].stop);
      const Blanks blanks = ids_[index] < blanks_.size() ? blanks_[ids_[index]] : Blanks{};
      place(token, blanks.leading == kNone ? count_blanks(token) : blanks);
    }
    end_word(spans_.size());
  }

  void take_added(u32 id, Bytes text) override {
    is_sound_ = is_sound_ && !ids_.empty() && ids_[0] == id;
    if (!is_sound_) return;
    place(text, count_blanks(text));
    end_word(1);
  }

  void take_id(u32 /*unfinished*/) override { is_sound_ = false; }

 private:
  static constexpr size_t kMaxBytes = INT32_MAX;

  void number_characters() {
    characters_.clear();
    if (find_wide(text_, 0, [](u32 /*point*/) { return true; }) == text_.size()) return;
    u32* out = characters_.resize(text_.size());
    u32 number = -1;
    for (const u8 byte : text_) *out++ = number += u32{!is_continuation(byte)};
  }

  u32 character_of(const u8& byte) const {
    const size_t at = steps_->origin(&byte) - text_.data();
    return characters_.size() == 0 ? at : characters_[at];
  }

  void place(Bytes token, Blanks blanks) {
    *out_++ = {character_of(token.front()), character_of(token.back()) + 1, word_, blanks};
  }

  void end_word(size_t tokens) {
    ids_ = ids_.subspan(tokens);
    ++word_;
  }

  Blanks count_blanks(Bytes text) const {
    Blanks blanks = {};
    for (size_t at = 0, seen = 0; at < text.size(); ++seen) {
      const auto [point, size] = read_character(text, at);
      blanks.leading += u32{is_blank_[point] && blanks.leading == seen};
      blanks.trailing = is_blank_[point] ? blanks.trailing + 1 : 0;
      at += size;
    }
    return blanks;
  }

  std::unique_ptr<Model> model_;
  Chain for_offsets_;
  Chain for_words_;
  std::span<const Blanks> blanks_;  // by id, if the tokenizer trims; kNone if the text decides
  PointTable<bool> is_blank_;
  Buffer<u8> utf8_;
  Buffer<Span> spans_;

  // The document under way.
  Bytes text_;
  Buffer<u32> characters_;  // the number of each byte's character, unless all are ASCII
  const Chain* steps_ = nullptr;
  std::span<const u32> ids_;  // those that are left
  Place* out_ = nullptr;
  u32 word_ = 0;
  bool is_sound_ = true;
};

}  // namespace raytok
