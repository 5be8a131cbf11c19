// Seeded values, and what must hold for any of them. It needs no test runner, so that every runtime can run it.
import assert from 'node:assert/strict'
import { decode, encode } from 'weftnet'
import { seeded } from './seeded.mjs'

const list = (length, make) => Array.from({ length }, (_, index) => make(index))
const NUMBERS = [0, -0, 63, 64, -1, 2 ** 31 - 1, 2 ** 31, -(2 ** 31), -(2 ** 31) - 1, 2 ** 32 - 1, 2 ** 32, 2 ** 53]
const FRACTIONS = [0.1, -1e300, 5e-324, Number.NaN, Infinity, -Infinity]
const BIGINTS = [0n, -1n, 2n ** 63n, -(2n ** 63n), -(2n ** 63n) - 1n, 2n ** 64n, 2n ** 128n - 1n, -(2n ** 127n)]
const ALPHABETS = ['abc_', 'a\0"ÿ\x80', '019', 'żółw消息\ufeff\ufffd', 'a🐢']
const LENGTHS = [0, 1, 2, 5, 12, 13, 28, 29, 63, 64, 65, 256, 257, 600]
const KEYS = ['', 'id', 'name', 'constructor', 'toString', 'then', '0', '07', '1000', '1073741824', '4294967295', '-1']
const VIEWS = [Int8Array, Uint8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array, Uint32Array, DataView]
  .concat(Float32Array, Float64Array, BigInt64Array, BigUint64Array)
  .concat(globalThis.Float16Array ?? [])

/** Each is no value, or would not arrive equal. */
const POISONS = [
  () => {},
  Symbol('poison'),
  2n ** 128n,
  -(2n ** 127n) - 1n,
  new Date(Number.NaN),
  new Error('poison'),
  /poison/,
  new WeakMap(),
  new SharedArrayBuffer(1),
  Object(1),
  new Set().values(),
  Object.setPrototypeOf([1], null),
  Object.create({ inherited: 1 }),
  Object.create(Object.create(null)),
  Object.create(Map.prototype),
  Object.create(Array.prototype),
  new Proxy(new Set(), {}),
  new (class Point {})(),
  new (class extends Array {})(),
  new { Map: class extends Map {} }.Map(),
  new (class extends Date {})(0),
  new (class extends Uint8Array {})(1),
]

export class Values {
  constructor(seed) {
    this.random = seeded(seed)
    this.itemsLeft = 1500
  }

  pick(choices) {
    return choices[this.random(choices.length)]
  }

  /** It may have half a surrogate pair. */
  string() {
    const alphabet = this.pick(ALPHABETS)
    return list(this.pick(LENGTHS), () => this.pick(alphabet)).join('')
  }

  number() {
    return this.pick([this.pick(NUMBERS), this.pick(FRACTIONS), this.random(100), this.random(1e9) / 7])
  }

  key() {
    return this.pick([this.pick(KEYS), `key${this.random(400)}`, `key${this.random(1e9)}`, this.string()])
  }

  /** Its floats are no NaN, as a runtime may tell one NaN from another. */
  memory() {
    return Uint8Array.from(list(8 + 8 * this.pick([0, 1, 3, 256, 257]), () => this.random(64))).buffer
  }

  scalar() {
    return this.pick([
      () => this.pick([undefined, null, true, false]),
      () => this.number(),
      () => this.pick(BIGINTS),
      () => this.string(),
      () => new Date(this.pick([0, -1, 8.64e15, -8.64e15, this.random(2 ** 31)])),
      () => this.memory(),
      () => Buffer.from(this.memory()).subarray(this.random(8)),
      () => new (this.pick(VIEWS))(this.memory(), 8),
    ])()
  }

  value(depth = 4) {
    if (depth === 0 || this.itemsLeft <= 0 || this.random(4) === 0) return this.scalar()
    const length = this.pick([0, 1, 2, 3, 15, 16, 17, 90, 201])
    const child = () => (length > 20 && this.random(20) > 0 ? this.number() : this.value(depth - 1))
    const entries = () => list(length, () => [this.key(), child()])
    this.itemsLeft -= length
    return this.pick([
      () => list(length, child),
      () => Object.assign(list(length, child), { [length + 2]: child() }),
      () => Object.fromEntries(entries()),
      () => Object.setPrototypeOf(Object.fromEntries(entries()), null),
      () => list(length, () => ({ id: this.number(), name: child() })),
      () => new Map(list(length, (index) => [length < 4 ? [index, child()] : this.key(), child()])),
      () => new Set(list(length, (index) => (length < 4 ? [index, child()] : `${index}`))),
    ])()
  }

  /** Something that is no value, inside values. Returns it with the path to the fault. */
  poisoned(depth = this.random(5)) {
    if (depth === 0) return [this.pick(POISONS), '']
    const [[inner, path], sibling] = [this.poisoned(depth - 1), this.value(1)]
    return this.pick([
      [[sibling, inner], `[1]${path}`],
      [{ sibling, inner }, `.inner${path}`],
      [{ 'two words': inner }, `["two words"]${path}`],
      [new Map([[sibling, inner]]), `.values()[0]${path}`],
      [new Map([[inner, sibling]]), `.keys()[0]${path}`],
      [new Set([[sibling], inner]), `.values()[1]${path}`],
    ])
  }

  damage(bytes) {
    const copy = Buffer.alloc(this.random(4) === 0 ? this.random(bytes.length + 9) : bytes.length, bytes)
    for (let count = 1 + this.random(3); count > 0 && copy.length > 0; count--)
      copy[this.random(copy.length)] = this.pick([this.random(256), 0xd0 + this.random(42), 0, 0xff])
    return copy
  }
}

function checkDamage(values, bytes) {
  let value
  try {
    value = decode(values.damage(bytes))
  } catch (error) {
    assert.match(`${error.name} ${error.message}`, /^TypeError a value cannot be read: value\P{Cc}*$/u)
    return 1
  }
  assert.deepEqual(encode(decode(encode(value))), encode(value))
  return 0
}

/** Throws if anything fails. Returns how many of `damages` damaged messages were refused. */
export function checkValues(seed, damages = 4) {
  const values = new Values(seed)
  try {
    const value = values.value(values.random(5))
    const bytes = encode(value)
    const shift = values.random(8)
    assert.deepEqual(decode(bytes), value)
    assert.deepEqual(decode(Uint8Array.from(Buffer.concat([Buffer.alloc(shift), bytes])).subarray(shift)), value)

    const [poisoned, path] = values.poisoned()
    assert.throws(
      () => encode(poisoned),
      (error) => error instanceof TypeError && error.message.startsWith(`value${path} is `),
    )
    const refusals = list(damages, () => checkDamage(values, bytes)).reduce((sum, count) => sum + count, 0)
    assert.deepEqual(Object.keys(Object.prototype), [])
    return refusals
  } catch (cause) {
    throw new Error(`seed ${seed}`, { cause })
  }
}
