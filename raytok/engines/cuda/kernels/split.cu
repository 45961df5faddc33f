// Step 2: split the text into pieces.
//
// split_by_regex reads `ends` and writes `new_ends`, which adds the ends of the matches.
//
// A regex scan is serial in principle: where a match starts depends on where the last one ended.
// But between some pairs of character classes, the sync pairs, every attempt dies, so the scan
// restarts there whatever came before. A thread scans from the first sync pair in its chunk (if
// there is none, it has no work) to the first one past its chunk. Every attempt is thus made by
// exactly one thread, on the real text that follows it.

constexpr u32 END_CLASS = 0;

// A state is the offset of its row in `transitions`: 0 is dead, and the next row is the start.
// A transition is the next state, doubled, plus 1 if a match ends before this character.
struct Automaton {
  u16 transitions[MAX_TRANSITIONS];
  u64 sync_pairs[MAX_CLASSES];
  u8 byte_classes[256];
};

struct Symbol {
  u32 kind;
  int width;
};

KERNEL(THREADS) split_by_regex(const Job* job, const u16* transitions, u32 transition_count,
                               const u64* sync_pairs, u32 classes, const u8* byte_classes,
                               const u8* point_classes, u32 rule, const u32* ends, u32* new_ends,
                               u32* covered, u32* trouble, Tally* tally) {
  __shared__ Automaton automaton;
  if (job->idle()) return;
  copy_to_shared(automaton.transitions, transitions, transition_count);
  copy_to_shared(automaton.sync_pairs, sync_pairs, classes);
  copy_to_shared(automaton.byte_classes, byte_classes, 256);
  const StagedText text = stage_text(job);
  const Chunk chunk = own_chunk(job);
  atomicOr(&new_ends[thread_index()], ends[thread_index()]);

  const auto is_wide = [&](int p) { return automaton.byte_classes[text[p]] == WIDE; };
  const auto symbol_at = [&](int p) -> Symbol {
    if (!is_wide(p)) return {automaton.byte_classes[text[p]], 1};
    const Character found = character_at(text, p);
    return {point_classes[found.point], found.width};
  };
  const auto restarts = [&](int p) {
    if (bit(ends, p)) return true;
    if (is_wide(p) && is_continuation(text[p])) return false;
    const int before = is_wide(p - 1) ? character_start(text, p - 1) : p - 1;
    return (automaton.sync_pairs[symbol_at(before).kind] >> symbol_at(p).kind & 1) != 0;
  };

  int start = chunk.start;
  while (start < chunk.stop && !restarts(start)) ++start;
  if (start >= chunk.stop) return;

  // One flat loop, a transition a turn, so that the lanes of a warp stay together although their
  // matches end at different times.
  BitWriter cuts(new_ends);
  u32 state = classes;
  int p = start, match_end = start;
  for (int steps = 0; steps < MAX_SCAN_STEPS; ++steps) {
    COUNT_WORK(dfa_steps);
    const Symbol symbol = p > start && bit(ends, p) ? Symbol{END_CLASS, 0} : symbol_at(p);
    const u32 transition = automaton.transitions[state + symbol.kind];
    if (transition & 1) match_end = p;
    state = transition >> 1;
    p += symbol.width;
    if (state != 0) continue;

    const bool matched = match_end > start;
    p = matched ? match_end : start + symbol_at(start).width;
    if (matched && rule & CUT_BEFORE) cuts.set(start);
    if (matched && rule & CUT_AFTER) cuts.set(p);
    if (rule & (matched ? DROP_MATCHES : DROP_GAPS)) set_bits(covered, start, p);
    if (p >= chunk.stop && restarts(p)) return;
    state = classes;
    start = match_end = p;
  }
  give_up(trouble, tally, start, STEP_BUDGET);
}

// A model that works on characters may have no regex at all. Its text can still be cut between
// any two characters that no merge joins. A thread adds those cuts to its own word of `ends`.
KERNEL(THREADS) split_unjoinable(const Job* job, const u32* ascii_pairs, const u64* pairs,
                                 u32 pair_mask, u32* ends) {
  __shared__ u32 joinable_ascii[128 * 128 / 32];
  if (job->idle()) return;
  copy_to_shared(joinable_ascii, ascii_pairs, 128 * 128 / 32);
  const StagedText text = stage_text(job);
  const Chunk chunk = own_chunk(job);
  if (chunk.start >= chunk.stop) return;

  const PairTable joinable = {pairs, pair_mask};
  u32 cuts = 0, x = chunk.start > 0 ? character_before(text, chunk.start).point : 0;
  for (int p = chunk.start; p < chunk.stop; ++p) {
    if (is_continuation(text[p])) continue;
    const u32 y = character_at(text, p).point;
    const bool joins =
        (x | y) < 128 ? bit(joinable_ascii, x * 128 + y) : joinable.find(x, y) != NONE;
    if (!joins) cuts |= 1u << (p - chunk.start);
    x = y;
  }
  ends[thread_index()] |= cuts;
}
