// What a peer can send in the frames of calls and topics: their limits, and damage.
import test from 'ava'
import { argumentOf, channelOf, kindOf, MAX_CONTROL_BYTES, OPEN, tagOf, u32, u64 } from '../../dist/channels/wire.js'
import { methodTableOf } from '../../dist/rpc/method-table.js'
import { ServerSession } from '../../dist/rpc/server-session.js'
import { CallKind, FailureReason } from '../../dist/rpc/wire.js'
import { TopicKind } from '../../dist/topics/wire.js'
import { encode } from '../../dist/values/message.js'
import { CONVERSATIONS, converse, tryMutations } from '../helpers/mutation.mjs'

const never = () => {}

// A conversation is had in one run of JavaScript, so no method of an earlier test may still have the turn.
test.beforeEach(() => new Promise(setImmediate))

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

test('a client that ignores the bound on its requests has its further calls refused, and is still read', async (t) => {
  const [sent, pauses] = [[], []]
  const link = {
    tryPack: (tag) => sent.push([kindOf(tag), argumentOf(tag), channelOf(tag)]),
    setPaused: (isPaused) => pauses.push(isPaused),
    cork: never,
    pause: never,
  }
  let started = 0
  const hold = () => new Promise(() => started++)
  const terms = { ...methodTableOf({ hold }), maxConcurrentCalls: 0, maxBytes: 64 << 20 }
  const { multiplexer } = new ServerSession(link, {}, terms, { now: () => 0, after: () => never })
  const call = Buffer.concat([Buffer.alloc(8), encode(Buffer.alloc(64 << 20))])
  multiplexer.handleMessage(u32(4096), tagOf(OPEN, 0, 0))
  for (let channel = 1; channel <= 13; channel++) {
    multiplexer.handleMessage(call, tagOf(CallKind.Call, 0, channel))
    await new Promise(setImmediate)
  }
  t.deepEqual([started, pauses.at(-1), sent.slice(1)], [4, false, [[CallKind.Failed, FailureReason.Overloaded, 13]]])
})

test('a damaged frame is taken or refused with ERR_PROTOCOL, and nothing else', (t) => {
  for (const [name, frames] of Object.entries(CONVERSATIONS)) t.is(converse(name, frames), undefined, name)
  let refusals = 0
  for (let seed = 0; seed < 5000; seed++) refusals += tryMutations(seed)
  t.true(refusals > 1000 && refusals < 4500, `${refusals}`)
})
