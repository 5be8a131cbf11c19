// The values whose encodings `vectors/values.json` holds. The crate's tests build the same.
export const VALUES = {
  scalars: [null, true, 1, -200, 0.5, 'żółw'],
  absent: { a: undefined },
  'negative zero': -0,
  'wide number': 2 ** 40,
  bigint: 2n ** 64n - 1n,
  date: new Date(1_700_000_000_123),
  buffer: Buffer.from('abc'),
  floats: Float32Array.of(1, 2),
  tensor: { name: Buffer.from('w'), shape: [2], data: Float64Array.of(1, -1) },
}
