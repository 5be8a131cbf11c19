// What a peer can send: the wire's vectors, its limits, and damage.
import { readFileSync } from 'node:fs'
import test from 'ava'
import { u32, u64 } from '../../dist/frames/wire.js'
import { decodeValue } from '../../dist/values/decode.js'
import { encodeValue } from '../../dist/values/encode.js'
import { CONVERSATIONS, converse, tryMutations } from '../helpers/mutation.mjs'
import { VALUES } from '../helpers/vectors.mjs'

const vectors = JSON.parse(readFileSync(new URL('../vectors/values.json', import.meta.url)))
const packed = (...bytes) => Buffer.concat([u64(Buffer.concat(bytes).length), ...bytes])
const nested = (depth) => (depth === 0 ? 1 : [nested(depth - 1)])

// A conversation is had in one run of JavaScript, so no method of an earlier test may still have the turn.
test.beforeEach(() => new Promise(setImmediate))

test('values are encoded as the vectors have them', (t) => {
  t.deepEqual(Object.keys(vectors), Object.keys(VALUES))
  for (const [name, value] of Object.entries(VALUES)) {
    t.is(Buffer.concat(encodeValue(value, name).parts).toString('hex'), vectors[name], name)
    t.deepEqual(decodeValue(Buffer.from(vectors[name], 'hex')), value)
  }
})

test('a value with __proto__ is refused, and pollutes nothing', (t) => {
  const value = packed(Buffer.from('\x81\xa9__proto__\x81\xa8polluted\x01', 'latin1'))
  t.throws(() => decodeValue(value), { code: 'ERR_PROTOCOL', message: /__proto__/ })
  const inherited = { constructor: { prototype: { polluted: 1 } } }
  t.is(JSON.stringify(decodeValue(encodeValue(inherited, 'value').parts[0])), JSON.stringify(inherited))
  t.false('polluted' in {})
})

test('both ends hold a value to 64 levels and 2^22 items, before anything is allocated for more', (t) => {
  t.deepEqual(decodeValue(encodeValue(nested(64), 'value').parts[0]), nested(64))
  t.throws(() => encodeValue(nested(65), 'value'), { instanceOf: RangeError, message: /deeper than 64/ })
  t.throws(() => decodeValue(packed(Buffer.alloc(65, 0x91), Buffer.of(1))), { message: /deeper than 64/ })
  t.throws(() => encodeValue(Array(2 ** 22).fill(0), 'value'), { instanceOf: RangeError, message: /4194304 items/ })
  t.throws(() => decodeValue(packed(Buffer.of(0xdd, 0, 0x40, 0, 0))), { message: /4194304 items/ })
})

test('each limit on what a peer can make an end hold drops the connection', (t) => {
  const begin = (channel, length, kind = 4) => [1, 0, channel, Buffer.concat([u32(length), Buffer.of(kind)])]
  const [, [, , , value], , item] = CONVERSATIONS.server
  const subscribe = (channel, window, filters) => [
    4,
    0,
    channel,
    Buffer.concat([u64(window), u64(0), Buffer.alloc(2 * filters)]),
  ]
  for (const [name, opening, frames, why] of [
    ['server', 0, [[4, 0, 1, value]], /OPEN is not its first/],
    ['server', 1, [[4, 0, 5, value]], /past the limit/],
    ['server', 1, [[4, 2, 1, value]], /not listed/],
    ['server', 3, [[4, 0, 2, value]], /channel in use/],
    ['server', 3, Array(33).fill(item), /without credit/],
    ['server', 3, [[10, 0, 2, u32(5 << 20)]], /too much credit/],
    ['server', 1, [begin(1, 2 ** 31)], /too large/],
    ['server', 1, [[4, 0, 1, Buffer.alloc(16 + 4097)]], /too large/],
    ['server', 1, Array.from({ length: 33 }, (_, index) => begin(index + 1, 100)), /too many frames are unfinished/],
    ['client', 1, [begin(1, 8 + 4097, 5)], /too large/],
    ['publisher', 1, [subscribe(2 ** 14 + 1, 1, 1)], /past the limit/],
    ['publisher', 1, [subscribe(1, 2 ** 30 + 1, 1)], /malformed/],
    ['publisher', 1, [subscribe(1, 1, 2 ** 16), subscribe(2, 1, 1)], /too many filters/],
    ['publisher', 2, [[10, 0, 1, Buffer.concat([u64(10), u64(0)])]], /more than it was sent/],
    ['subscriber', 3, Array(4).fill([9, 3, 1]), /overrun/],
  ]) {
    const conversation = [...CONVERSATIONS[name].slice(0, opening), ...frames]
    t.is(converse(name, conversation.slice(0, -1)), undefined)
    t.regex(converse(name, conversation).message, why)
  }
})

test('by default a client may have 1,024 calls to one method under way, and no more', (t) => {
  const [open, [, , , value]] = CONVERSATIONS.server
  const calls = (count) => Array.from({ length: count }, (_, index) => [4, 2, index + 1, value])
  t.is(converse('serverWithNoLimit', [open, ...calls(1024)]), undefined)
  t.regex(converse('serverWithNoLimit', [open, ...calls(1025)]).message, /past the limit/)
})

test('a damaged frame or value is taken or refused with ERR_PROTOCOL, and nothing else', (t) => {
  for (const [name, frames] of Object.entries(CONVERSATIONS)) t.is(converse(name, frames), undefined, name)
  let refusals = 0
  for (let seed = 0; seed < 5000; seed++) refusals += tryMutations(seed)
  t.true(refusals > 2000 && refusals < 9000, `${refusals}`)
})
