// Guard bytes and poison. guards.cu runs this on a GPU, and guards.c on the host device.
// After a change, run scripts/generate.sh and commit what it writes.
#ifndef GRAPHPOOL_GUARDS_H
#define GRAPHPOOL_GUARDS_H

typedef unsigned long long gp_word;

// What a check does to a block, in this order.
enum {
  // Report a damaged guard, and any poison that was copied here from a freed block.
  GP_VERIFY = 1,
  GP_SET_GUARD = 2,
  GP_POISON_NEW = 4,
  GP_POISON_FREED = 8,
};

enum { GP_OVERRUN = 1, GP_STALE = 2 };

enum {
  GP_LOG_SLOTS = 256,
  // A freed block's poison has room for this many of its tag's low bits.
  GP_POISON_TAG_BITS = 18,
};

typedef struct gp_check {
  // The block, which is aligned to a word.
  gp_word address;
  gp_word bytes;
  // How many of those bytes to poison or search.
  gp_word reach;
  // The address of a gp_log.
  gp_word log;
  // The length of the guard, which follows the block at once.
  unsigned guard;
  // What faults call the block.
  unsigned tag;
  unsigned steps;
  unsigned unused;
} gp_check;

// One word, so that the host never sees half of one.
typedef struct gp_fault {
  unsigned tag;
  // The low byte is GP_OVERRUN or GP_STALE. Above it is the first damaged byte's offset in the guard,
  // or the tag from the poison.
  unsigned detail;
} gp_fault;

// Host memory that the device writes to. The host takes `raised` and then the faults, leaving zeros.
typedef struct gp_log {
  gp_word raised;
  gp_word faults[GP_LOG_SLOTS];
} gp_log;

#ifdef GP_FUNCTION

// Poison is a NaN as f16, bf16, f32 and f64, and huge as an index. A freed block's has six bits of
// its tag in each of the three low quarters.
#define GP_NEW 0x7ffa7ffa7ffa7ffaull
#define GP_FREED 0x7ff57fc07fc07fc0ull
#define GP_TAG_FIELDS 0x0000003f003f003full

GP_FUNCTION gp_word gp_poison_of(gp_word tag) {
  return GP_FREED | (tag & 0x3f) | (tag >> 6 & 0x3f) << 16 | (tag >> 12 & 0x3f) << 32;
}

GP_FUNCTION unsigned gp_tag_in(gp_word poison) {
  return (poison & 0x3f) | (poison >> 16 & 0x3f) << 6 | (poison >> 32 & 0x3f) << 12;
}

// It varies, so that no fill can pass for it.
GP_FUNCTION unsigned char gp_guard_byte(unsigned offset) { return 0xa5 ^ (offset & 0x1f); }

GP_FUNCTION void gp_report(const gp_check* check, unsigned kind, unsigned value) {
  union {
    gp_fault fault;
    gp_word word;
  } entry = {{check->tag, kind | value << 8}};
  gp_log* log = (gp_log*)check->log;
  GP_PUBLISH(&log->faults[(2 * check->tag + kind) % GP_LOG_SLOTS], entry.word);
  GP_PUBLISH(&log->raised, 1);
}

// The part of a check that one thread does: the guard, and the bytes after the last whole word.
GP_FUNCTION void gp_check_end(const gp_check* check, gp_word poison) {
  unsigned char* block = (unsigned char*)check->address;
  unsigned char* guard = block + check->bytes;
  unsigned first = check->guard;
  if (check->steps & GP_VERIFY) {
    for (unsigned i = check->guard; i-- > 0;) first = guard[i] == gp_guard_byte(i) ? first : i;
  }
  if (first < check->guard) gp_report(check, GP_OVERRUN, first);
  // Mending the guard makes one overrun one report.
  if (first < check->guard || check->steps & GP_SET_GUARD) {
    for (unsigned i = 0; i < check->guard; i++) guard[i] = gp_guard_byte(i);
  }
  for (gp_word i = check->reach & ~7ull; poison && i < check->reach; i++) {
    block[i] = poison >> i % 8 * 8;
  }
}

// The work of thread number `thread` out of `threads`.
GP_FUNCTION void gp_check_part(const gp_check* check, gp_word thread, gp_word threads) {
  const gp_word poison = check->steps & GP_POISON_FREED ? gp_poison_of(check->tag)
                         : check->steps & GP_POISON_NEW ? GP_NEW
                                                        : 0;
  const unsigned verify = check->steps & GP_VERIFY;
  gp_word* words = (gp_word*)check->address;
  gp_word stale = 0;
  for (gp_word i = thread; (poison || verify) && i < check->reach / 8; i += threads) {
    if (verify && (words[i] & ~GP_TAG_FIELDS) == GP_FREED) {
      stale = words[i];
      words[i] = GP_NEW;
    }
    if (poison) words[i] = poison;
  }
  if (stale) gp_report(check, GP_STALE, gp_tag_in(stale));
  if (thread == 0) gp_check_end(check, poison);
}

#endif
#endif
