// How a value is laid out. `docs/values.md` specifies it. Users store what `encode` returns, so a change here needs a new version.
// biome-ignore-all lint/suspicious/noConstEnum: V8 makes a jump table only of literal cases

/** The first byte of each item. */
export const enum Tag {
  // Each of the first four starts a range of tags, and a tag's place in its range is a number.
  SmallInteger = 0x00,
  ShortLatin1 = 0x40,
  LowName = 0x80,
  ShortArray = 0xc0,
  /** The first of a range too: one tag for each of `BINARY_KINDS`. */
  Binary = 0xd0,
  Undefined = 0xe0,
  Null,
  False,
  True,
  Int32,
  Uint32,
  Float64,
  Int64,
  Uint64,
  Int128,
  Uint128,
  Latin1,
  Utf16,
  Utf8,
  Date,
  Array,
  Hole,
  Object,
  NullPrototypeObject,
  Map,
  Set,
  End,
  NewName,
  HighName,
  Some,
  WholeFloat64,
}

export const enum Format {
  /** No UTF-8 text has this byte, so text is never mistaken for a value. */
  Mark = 0xf7,
  Version = 1,
  /** What a typed array that is the whole value has before its bytes. */
  HeadBytes = 8,
  /** How many tags each of the first three ranges has. */
  RangeSize = 64,
  ShortArrays = 16,
  NameSlots = 256,
  LongestNameBytes = 128,
}

export const enum Limit {
  Depth = 64,
  Items = 1 << 22,
  /** What a Map, Set or ArrayBuffer counts for, as an empty one takes several times the memory of any other item. */
  HeavyItems = 3,
}

/** A name is a key that a value spells out once. No key that needs care when it is assigned may be one. */
export function mayBeName(key: string): boolean {
  const first = key.charCodeAt(0)
  return !(first >= 0x30 && first <= 0x39) && key !== '__proto__'
}
