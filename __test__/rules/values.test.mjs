// The codec of values: its stored format, its limits, and what holds for any value.
import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { isDeepStrictEqual } from 'node:util'
import { runInNewContext, runInThisContext } from 'node:vm'
import test from 'ava'
import { decode, encode, lend } from 'weftnet'
import { resultOf, root } from '../helpers/child.mjs'
import { checkValues } from '../helpers/values.mjs'
import { JAVASCRIPT_VALUES, RUST_VALUES, VALUES } from '../helpers/vectors.mjs'

const vectors = JSON.parse(readFileSync(new URL('../vectors/values-1.json', import.meta.url)))
const SEEDS = Number(process.env.WEFTNET_RULE_SEEDS ?? 600)
const message = (hex) => Buffer.from(`f701${hex}`.replaceAll(' ', ''), 'hex')
const hexOf = (text) => Buffer.from(text).toString('hex')
const nested = (depth, wrap) => (depth === 0 ? 1 : wrap(nested(depth - 1, wrap)))
const unreadable = (t, bytes, why) => t.throws(() => decode(bytes), { instanceOf: TypeError, message: why })

test('what was stored in format 1 is read whole, and is still what is written', (t) => {
  const written = { ...VALUES, ...JAVASCRIPT_VALUES }
  t.deepEqual(Object.keys(vectors), Object.keys({ ...written, ...RUST_VALUES }))
  for (const [name, value] of Object.entries({ ...written, ...RUST_VALUES }))
    t.true(isDeepStrictEqual(decode(Buffer.from(vectors[name], 'hex')), value), name)
  for (const [name, value] of Object.entries(written)) t.is(encode(value).toString('hex'), vectors[name], name)
})

test('a value arrives equal or is refused with its path, and damaged bytes are a TypeError', (t) => {
  let refusals = 0
  for (let seed = 0; seed < SEEDS; seed++) refusals += checkValues(seed)
  t.true(refusals > SEEDS && refusals < 4 * SEEDS, `${refusals}`)
})

test('all of that holds where no code may be made from strings', (t) => {
  const program = `import { checkValues } from './__test__/helpers/values.mjs'
    for (let seed = 0; seed < 100; seed++) checkValues(seed)
    try { eval('') } catch ({ name }) { console.log(name) }`
  const words = ['--disallow-code-generation-from-strings', '--input-type=module', '-e', program]
  t.is(execFileSync(process.execPath, words, { cwd: root, encoding: 'utf8' }), 'EvalError\n')
})

test('values whose keys never come again, or come again late, arrive equal', (t) => {
  const odd = Array.from({ length: 6000 }, (_, index) => ({ [`odd${index}`]: index }))
  const value = [odd, Array.from({ length: 100 }, (_, id) => ({ id, late: true })), odd]
  const bytes = encode(value)
  t.true(isDeepStrictEqual(decode(bytes), value))
  for (let count = 0; count < 12; count++) {
    encode(odd.slice(500 * count))
    t.true(encode(value).equals(bytes), 'what the encoder has cached changes nothing')
  }
})

test('a value of another realm is taken, and a subclass there is refused', (t) => {
  const source =
    '({ list: [1], at: new Date(5), map: new Map([[1, new Set([2])]]), data: Int8Array.of(3), memory: new ArrayBuffer(1) })'
  t.deepEqual(decode(encode(runInNewContext(source))), runInThisContext(source))
  t.throws(() => encode(runInNewContext('new (class Rows extends Array {})')), { message: /instance of Rows/ })
})

test('what would be lost on the way is refused, and a cycle is named where it closes', (t) => {
  const map = new Map()
  map.set('self', { map })
  const wide = { before: Array(2 ** 20).fill(0) }
  wide.again = wide
  for (const [value, why] of [
    [Object.assign(new Map(), { note: 1 }), /^value\.note is a property of a Map/],
    [[Object.assign(new Date(0), { zone: 'UTC' })], /^value\[0\]\.zone is a property of a Date/],
    [{ query: Object.create({}) }, /^value\.query is an object that inherits from another/],
    [map, /^value\.values\(\)\[0\]\.map is part of a cycle/],
    [wide, /^value\.again is part of a cycle/],
  ])
    t.throws(() => encode(value), { instanceOf: TypeError, message: why })
})

test('a getter may encode, throw, or detach an array, and the next value is none the worse', (t) => {
  const getting = (get, rest) => Object.defineProperty({ ...rest }, 'got', { enumerable: true, get })
  const inner = { id: 2, name: 'inner' }
  const outer = decode(encode([{ id: 1 }, getting(() => encode(inner)), { id: 3 }]))
  t.deepEqual([outer[0], decode(outer[1].got), outer[2]], [{ id: 1 }, inner, { id: 3 }])
  const error = new SyntaxError('from a getter')
  const fail = () => {
    throw error
  }
  t.throws(() => encode(getting(fail, { id: 1 })), { is: error })
  const data = new Uint8Array(5000)
  const detach = () => void structuredClone(data.buffer, { transfer: [data.buffer] })
  t.throws(() => encode(getting(detach, { data })), { instanceOf: TypeError, message: /detached or resized/ })
  t.deepEqual(decode(encode({ id: 4, data, memory: data.buffer })), {
    id: 4,
    data: new Uint8Array(),
    memory: new ArrayBuffer(),
  })
})

test('a message has memory of its own, shows nothing of an earlier value, and releases what was lent', async (t) => {
  encode('\xff'.repeat(100))
  const released = new Promise((resolve) => {
    const bytes = encode([1, lend(Buffer.alloc(3000), resolve)])
    t.is(bytes.buffer.byteLength, bytes.length)
    t.false(bytes.includes(0xff))
  })
  await released
})

test('typed arrays are views of an aligned message, and copies of any other', (t) => {
  const bytes = encode({ floats: Float64Array.of(1, 2), bytes: Buffer.of(3) })
  t.is(decode(bytes).floats.buffer, bytes.buffer)
  const shifted = new Uint8Array(bytes.length + 1).subarray(1)
  shifted.set(bytes)
  t.not(decode(shifted).floats.buffer, shifted.buffer)
  t.is(decode(shifted).bytes.buffer, shifted.buffer)
})

test('bad bytes are refused with their cause and path', (t) => {
  for (const [bytes, why] of [
    [Buffer.alloc(0), /value is cut short/],
    [Buffer.from('{"json":1}'), /does not start as an encoded value does/],
    [Buffer.of(0xf7, 2, 0), /has format version 2, and this weftnet reads version 1/],
    [message('01 01'), /has bytes after its end/],
    [message('c2 01 f1 f64161 e4 01'), /value\[1\]\.a is cut short/],
    [message('f1 80 01 f5'), /refers to a name that it has not spelled out/],
    [message('f1 e3 01 f5'), /neither a string nor an integer/],
    [message(`f1 f6 eb81000000 ${'61'.repeat(129)} 01 f5`), /name that is too long/],
    [message('ed 01000000 ff'), /not in the encoding that it claims/],
    [message('d9 03000000 00 010203'), /ends inside an element/],
    [message('f4 01 01 f5'), /two keys that are the same/],
    [message('ee 000000000000f87f 00000000'), /invalid Date/],
    [message('ff'), /the tag 0xff/],
    ['text', /data must be a Buffer/],
  ])
    unreadable(t, bytes, why)
})

test('__proto__ is refused however it is spelled, and no other key pollutes anything', (t) => {
  const spellings = [
    `49 ${hexOf('__proto__')}`,
    `eb09000000 ${hexOf('__proto__')}`,
    `ed09000000 ${hexOf('__proto__')}`,
    `ec12000000 ${Buffer.from('__proto__', 'utf16le').toString('hex')}`,
  ]
  for (const key of [...spellings, ...spellings.map((spelling) => `f6 ${spelling}`)])
    for (const object of ['f1', 'f2'])
      unreadable(t, message(`${object} ${key} f1 48${hexOf('polluted')} 01 f5 f5`), /__proto__/)
  const inherited = { constructor: { prototype: { polluted: 1 } }, keys: new Map([['__proto__', { polluted: 1 }]]) }
  t.true(isDeepStrictEqual(decode(encode(inherited)), inherited))
  t.false('polluted' in {})
})

test('both ends hold a value to 64 levels and 2^22 items, before anything is allocated for more', (t) => {
  for (const wrap of [(inner) => [inner], (inner) => ({ inner }), (inner) => new Set([inner])]) {
    t.deepEqual(decode(encode(nested(64, wrap))), nested(64, wrap))
    t.throws(() => encode(nested(65, wrap)), { instanceOf: RangeError, message: /deeper than 64/ })
  }
  for (const level of ['c1', 'f4', 'f8', 'f1 01']) unreadable(t, message(`${level.repeat(65)} 01`), /deeper than 64/)
  t.is(decode(encode(Array(2 ** 22 - 1).fill(0))).length, 2 ** 22 - 1)
  t.throws(() => encode(Array(2 ** 22).fill(0)), { instanceOf: RangeError, message: /4194304 items/ })
  t.throws(() => encode(Array(2 ** 21).fill(new Set())), { instanceOf: RangeError, message: /4194304 items/ })
  unreadable(t, message('ef 00004000'), /4194304 items/)
  unreadable(t, message('ef 00003000 01'), /value is cut short/)
})

test('no shape takes much more of the heap than its footprint says, and the decoder remembers little', async (t) => {
  const measure = async ({ encode, decode, seeded, tell }) => {
    const { Decoder } = await import('./dist/values/decode.js')
    const heap = () => globalThis.gc() ?? process.memoryUsage().heapUsed
    const random = seeded(1)
    const shapes = {
      objects: () => ({}),
      'null prototypes': () => Object.create(null),
      arrays: () => [],
      maps: () => new Map(),
      sets: () => new Set([1]),
      dates: () => new Date(0.5e12),
      views: () => new Float32Array(0),
      memories: () => new ArrayBuffer(0),
      bigints: () => 2n ** 100n,
      strings: (index) => `${index}`,
      'high indexes': () => ({ 1000: 0 }),
      'low indexes': () => ({ 8: 0 }),
      'new keys': (index) => ({ [`key${index}`]: 0 }),
      'new orders': () => Object.fromEntries(Array.from({ length: 16 }, () => [`k${random(60)}`, 0])),
    }
    const ratioOf = (bytes) => {
      const [before, decoder] = [heap(), new Decoder(bytes)]
      const value = decoder.decode('value', Error)
      const growth = heap() - before
      return value && growth / decoder.footprint
    }
    const encoded = (make) => encode(Array.from({ length: 20_000 }, (_, index) => make(index)))
    const ratios = Object.entries(shapes).map(([name, make]) => [name, ratioOf(encoded(make))])
    const before = heap()
    for (let index = 0; index < 100_000; index++) decode(encode({ [`${'k'.repeat(50)}${index}`]: 0 }))
    const remembered = heap() - before
    const kept = Array.from({ length: 200 }, () => decode(encode(['x'.repeat(20), 'y'.repeat(1e5)]))[0])
    await tell({ ratios, remembered, pinned: (heap() - before - remembered) / kept.length })
  }
  const { ratios, remembered, pinned } = await resultOf(t, measure, null, { flags: ['--expose-gc'] })
  t.log(ratios.map(([name, ratio]) => `${name} ${ratio.toFixed(2)}`).join(', '))
  t.deepEqual(
    ratios.filter(([, ratio]) => ratio > 2),
    [],
  )
  t.true(remembered < 4 << 20, `${remembered} bytes are remembered`)
  t.true(pinned < 4096, `a string pins ${pinned} bytes`)
})
