// The values whose encodings `vectors/values-1.json` holds. The crate's tests build the same values.
const rows = Array.from({ length: 2 }, (_, id) => ({ id, ok: id > 0 }))
/** Past 64 names a reference takes two bytes, and past 256 the slots are used again. */
const manyNames = ['a', 'b', 'b', 'a'].map((prefix) =>
  Object.fromEntries(Array.from({ length: 150 }, (_, index) => [prefix + index, index])),
)

/** Both languages write these alike. */
export const VALUES = {
  scalars: [null, true, false, 1, 63, 64, -200, 2 ** 31, 0.5, 'text', 'x'.repeat(64)],
  'negative zero': -0,
  bigints: [2n ** 64n - 1n, -(2n ** 63n), 2n ** 128n - 1n, -(2n ** 127n)],
  date: new Date(1_700_000_000_123),
  buffer: Buffer.from('abc'),
  floats: Float32Array.of(1, 2),
  tensor: { name: Buffer.from('w'), shape: [2], data: Float64Array.of(1, -1) },
  rows,
  'long array': Array.from({ length: 16 }, (_, index) => index),
  collections: [new Map([[7, 'seven']]), new Set(['a']), Uint8Array.of(1, 2).buffer],
}

/** Only JavaScript writes these. */
export const JAVASCRIPT_VALUES = {
  absent: { a: undefined },
  'wide number': 2 ** 40,
  'small bigint': 5n,
  'latin-1': 'Größe',
  'utf-16': 'żółw 🐢',
  'half a pair': ['\ud83d'],
  hole: Object.assign([], { 1: 1 }),
  'null prototype': Object.assign(Object.create(null), { a: 1 }),
  'index keys': { 7: 1 },
  'many names': manyNames,
  views: [Uint8Array, Uint8ClampedArray, Int8Array, Int16Array, Uint16Array, Int32Array, Uint32Array]
    .map((Kind) => Kind.of(1))
    .concat([BigInt64Array.of(-1n), BigUint64Array.of(1n), new DataView(new ArrayBuffer(1))]),
}

/** What JavaScript makes of the forms that only Rust writes. */
export const RUST_VALUES = {
  'utf-8': { żółw: '🐢' },
  'nested options': [null, null, null],
  'integer keys': { 7: 1, 4294967296: 2 },
  nanoseconds: new Date(-1),
}
