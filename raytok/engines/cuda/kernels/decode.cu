// Decoding: writes the spelling of each id, one after another.
//
// Reads the ids, and `starts`, the first id of each row and the end of the last. Writes the text,
// and `Spelled`, which says where each row is in it. The host checks that each row is UTF-8.
//
// A token's place is the sum of the sizes before it, so the sizes are looked up twice: once to add
// up each block, and once to write. A block owns BLOCK_TOKENS ids, and neighbouring threads take
// neighbouring ids, so that their stores fall close together.

struct Spelled {
  u32 size, unknown;  // the bytes of text, and whether some id has no token

  INLINE int* offsets() const { return (int*)(this + 1); }
};

struct Tokens {
  const u32* words;
  u32 width, count;  // an int64 is two words wide
  const uint4* entries;
  u32 id_limit, skipped_tag;

  INLINE u32 id(int i) const { return width == 2 && words[2 * i + 1] ? NONE : words[i * width]; }
  INLINE u32 tag(int i) const { return id(i) < id_limit ? entries[id(i)].w >> 24 : NO_SPELLING; }
  INLINE bool is_spelled(int i) const {
    return (u32)i < count && !(tag(i) & (skipped_tag | NO_SPELLING));
  }
};

struct Spelling {
  const u8* bytes;
  int size;
};

INLINE bool is_elsewhere(const uint4* entry) { return entry->w >> 24 & SPELLED_ELSEWHERE; }

INLINE int size_of(const uint4* entry) {
  return is_elsewhere(entry) ? entry->y : entry->w >> 24 & SIZE_MASK;
}

INLINE Spelling spelling_of(const uint4* entry, const u8* long_bytes) {
  return {is_elsewhere(entry) ? long_bytes + entry->x : (const u8*)entry, size_of(entry)};
}

#define TOKEN_PARAMETERS \
  const u32 *words, u32 width, u32 count, const uint4 *entries, u32 id_limit, u32 skipped_tag
#define TOKENS {words, width, count, entries, id_limit, skipped_tag}

// Most decoders spell the first token of a text apart. A thread finds that of one row.
KERNEL(THREADS) mark_first_tokens(TOKEN_PARAMETERS, const int* starts, u32 rows, u32* firsts) {
  const Tokens tokens = TOKENS;
  const u32 row = thread_index();
  if (row >= rows) return;
  int i = starts[row];
  while (i < starts[row + 1] && !tokens.is_spelled(i)) ++i;
  if (i < starts[row + 1]) set_bit(firsts, i);
}

KERNEL(THREADS) measure_tokens(TOKEN_PARAMETERS, const uint4* first_entries, const u32* firsts,
                               int* counts, Spelled* spelled) {
  const Tokens tokens = TOKENS;
  const int base = blockIdx.x * BLOCK_TOKENS;
  int size = 0;
  for (int i = base + threadIdx.x; i < min(base + BLOCK_TOKENS, (int)count); i += THREADS) {
    if (tokens.tag(i) & NO_SPELLING) atomicOr(&spelled->unknown, 1u);
    if (!tokens.is_spelled(i)) continue;
    size += size_of((bit(firsts, i) ? first_entries : entries) + tokens.id(i));
  }
  const int total = block_sum(size).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Also notes the place of each id, and of the end. Text past `room` is measured but not written.
KERNEL(THREADS) spell_tokens(TOKEN_PARAMETERS, const u8* long_bytes, const uint4* first_entries,
                             const u8* first_long_bytes, const u32* firsts, const int* counts,
                             u32* places, u8* text, u32 room) {
  const Tokens tokens = TOKENS;
  const int base = blockIdx.x * BLOCK_TOKENS;
  u32 done = sum_of_first(counts, blockIdx.x);
  for (int i = base + threadIdx.x; i < base + BLOCK_TOKENS; i += THREADS) {
    Spelling own = {nullptr, 0};
    if (tokens.is_spelled(i))
      own = bit(firsts, i) ? spelling_of(first_entries + tokens.id(i), first_long_bytes)
                           : spelling_of(entries + tokens.id(i), long_bytes);
    const Sum sizes = block_sum(own.size);
    const u32 place = places[i] = done + sizes.before;
    for (int at = 0; at < own.size && place + at < room; ++at) text[place + at] = own.bytes[at];
    done += sizes.total;
  }
}

KERNEL(THREADS) place_rows(const int* starts, u32 rows, const u32* places, Spelled* spelled) {
  const u32 row = thread_index();
  if (row <= rows) spelled->offsets()[row] = places[starts[row]];
  if (row == rows) spelled->size = places[starts[row]];
}
