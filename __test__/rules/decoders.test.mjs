// What a peer can send: the wire's vectors, its limits, and damage.
import { readFileSync } from 'node:fs'
import test from 'ava'
import { MAX_CONTROL_BYTES, u32, u64 } from '../../dist/channels/wire.js'
import { CallKind } from '../../dist/rpc/wire.js'
import { TopicKind } from '../../dist/topics/wire.js'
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
  const [, [, , , value], , item] = CONVERSATIONS.server
  const subscribe = (channel, window, filters) => [
    TopicKind.Subscribe,
    0,
    channel,
    Buffer.concat([u64(window), u64(0), Buffer.alloc(2 * filters)]),
  ]
  for (const [name, opening, frames, why] of [
    ['server', 0, [[CallKind.Call, 0, 1, value]], /OPEN is not its first/],
    ['server', 1, [[CallKind.Call, 0, 5, value]], /past the limit/],
    ['server', 1, [[CallKind.Call, 2, 1, value]], /not listed/],
    ['server', 3, [[CallKind.Call, 0, 2, value]], /channel in use/],
    ['server', 3, Array(33).fill(item), /without credit/],
    ['server', 3, [...Array(31).fill(item), [CallKind.Item, 0, 2, Buffer.alloc(1025)]], /without credit/],
    [
      'server',
      2,
      [
        [CallKind.Call, 1, 2, Buffer.concat([u32(0), u32(1 << 16), item[3]])],
        [CallKind.Need, 0, 2, u32(1)],
      ],
      /does not suit/,
    ],
    ['server', 1, [[CallKind.Call, 0, 1, Buffer.alloc(16 + 4097)]], /request is too large/],
    ['server', 1, [[CallKind.Call, 0, 1, Buffer.alloc(16 + 4097 + 2 ** 16)]], /frame is too large/],
    ['server', 3, [[CallKind.Item, 0, 2, Buffer.alloc(8 + 4097)]], /frame is too large/],
    ['server', 1, [[CallKind.Cancel, 0, 1, Buffer.alloc(MAX_CONTROL_BYTES + 1)]], /frame is too large/],
    ['client', 1, [[CallKind.Reply, 0, 1, Buffer.alloc(8 + 4097)]], /frame is too large/],
    ['client', 1, Array(33).fill(item), /without credit/],
    ['subscriber', 3, [[TopicKind.Message, 3, 1, Buffer.alloc(4097)]], /frame is too large/],
    ['publisher', 1, [subscribe(2 ** 14 + 1, 1, 1)], /past the limit/],
    ['publisher', 1, [subscribe(1, 2 ** 30 + 1, 1)], /malformed/],
    ['publisher', 1, [subscribe(1, 1, 2 ** 16), subscribe(2, 1, 1)], /too many filters/],
    ['publisher', 2, [[TopicKind.Credit, 0, 1, Buffer.concat([u64(10), u64(0)])]], /more than it was sent/],
    ['subscriber', 3, Array(4).fill([TopicKind.Message, 3, 1]), /overrun/],
  ]) {
    const conversation = [...CONVERSATIONS[name].slice(0, opening), ...frames]
    t.is(converse(name, conversation.slice(0, -1)), undefined)
    t.regex(String(converse(name, conversation)), why)
  }
})

test('by default a client may have 1,024 calls to one method under way, and no more', (t) => {
  const [open, [, , , value]] = CONVERSATIONS.server
  const calls = (count) => Array.from({ length: count }, (_, index) => [CallKind.Call, 2, index + 1, value])
  t.is(converse('serverWithNoLimit', [open, ...calls(1024)]), undefined)
  t.regex(converse('serverWithNoLimit', [open, ...calls(1025)]).message, /past the limit/)
})

test('a damaged frame or value is taken or refused with ERR_PROTOCOL, and nothing else', (t) => {
  for (const [name, frames] of Object.entries(CONVERSATIONS)) t.is(converse(name, frames), undefined, name)
  let refusals = 0
  for (let seed = 0; seed < 5000; seed++) refusals += tryMutations(seed)
  t.true(refusals > 2000 && refusals < 9000, `${refusals}`)
})
