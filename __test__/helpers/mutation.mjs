// Feeds the decoders frames that start out right and have been damaged.
import assert from 'node:assert/strict'
import { OPEN, tagOf, u32, u64 } from '../../dist/channels/wire.js'
import { Balancer } from '../../dist/rpc/balancer.js'
import { methodTableOf } from '../../dist/rpc/method-table.js'
import { ServerSession } from '../../dist/rpc/server-session.js'
import { CallKind } from '../../dist/rpc/wire.js'
import { Dispatcher } from '../../dist/topics/dispatcher.js'
import { PublisherSession } from '../../dist/topics/publisher-session.js'
import { SubscriptionQueue } from '../../dist/topics/subscription-queue.js'
import { SubscriptionTable } from '../../dist/topics/subscription-table.js'
import { encodeFilter, TopicKind } from '../../dist/topics/wire.js'
import { encode } from '../../dist/values/message.js'
import { seeded } from './fabric.mjs'
import { SimulatedStager } from './simulation.mjs'
import { VALUES } from './vectors.mjs'

const never = () => {}
const ADDRESS = { host: 'simulated', port: 0 }
const CLOCK = { now: () => 0, after: () => never }
const STAGER = new SimulatedStager()
const [NAMES, VALUE] = [encode(['echo', 'stream']), encode(VALUES.tensor)]
const call = (flags) => Buffer.concat([u32(5), u32(flags << 16), VALUE])
const filters = Buffer.concat(['a', 7n, { prefix: 'p' }].map(encodeFilter))

/** For each end: how to start it, and a right conversation with it, as kind, argument, channel and body. */
const ENDS = {
  server: [
    (link) => {
      async function* stream(items) {
        yield* items
      }
      const terms = { ...methodTableOf({ echo: (value) => value, stream }), maxConcurrentCalls: 4, maxBytes: 4096 }
      return new ServerSession(link, { peerMetadata: Buffer.alloc(0) }, terms, CLOCK)
    },
    [
      [OPEN, 0, 0, u32(4096)],
      [CallKind.Call, 0, 1, call(0)],
      [CallKind.Call, 1, 2, call(3)],
      [CallKind.Item, 0, 2, VALUE],
      [CallKind.Credit, 0, 2, u32(9)],
      [CallKind.Need, 0, 2, u32(2000)],
      [CallKind.Item, 0, 2, VALUE],
      [CallKind.End, 0, 2],
      [CallKind.Cancel, 2, 2],
    ],
  ],
  client: [
    (link) => {
      const balancer = new Balancer(CLOCK, { lastError: never, handleBusy: never })
      balancer.address = ADDRESS
      for (const isStream of [false, true, false]) {
        const started = balancer.prepare('echo', 1, isStream, {})
        ;(isStream ? started.replyItems().next() : started.reply()).catch(({ code }) => assert(code))
        balancer.start(started)
      }
      return balancer.addSession(link, 4096, { handleReady: never, handleRetired: never })
    },
    [
      [OPEN, 0, 0, Buffer.concat([u32(4096), u32(4), u32(NAMES.length), NAMES])],
      [CallKind.Reply, 0, 1, VALUE],
      [CallKind.Item, 0, 2, VALUE],
      [CallKind.Drain, 0, 0],
      [CallKind.End, 0, 2],
      [CallKind.Failed, 0, 3, encode({ name: 'Error', message: 'm', code: 1, details: encode([1]) })],
    ],
  ],
  publisher: [
    (link) => new PublisherSession(link, new Dispatcher(ADDRESS, CLOCK, Infinity, STAGER), { handleFilters: never }),
    [
      [OPEN, 0, 0, u32(4096)],
      [TopicKind.Subscribe, 2, 1, Buffer.concat([u64(99), u64(9), filters])],
      [TopicKind.Credit, 0, 1, Buffer.concat([u64(9), u64(0)])],
      [TopicKind.Unsubscribe, 0, 1],
    ],
  ],
  subscriber: [
    (link) => {
      const table = new SubscriptionTable()
      const consumer = {
        isFlowing: false,
        handleMessage: never,
        handleGap: never,
        handleEnd: never,
        dispatchSoon: never,
        isOverdue: never,
      }
      table.add(new SubscriptionQueue({ filters: ['a'], policy: 'drop', window: 200 }, consumer, CLOCK), never)
      return table.addSession(link, {}, 4096, { handleReady: never, handleRetired: never })
    },
    [
      [OPEN, 0, 0, u64(0)],
      [TopicKind.Subscribed, 0, 1],
      [TopicKind.Topic, 3, 1, encodeFilter('a')],
      [TopicKind.Message, 3, 1, VALUE],
      [TopicKind.Stalled, 0, 1],
      [TopicKind.Gap, 0, 1, u64(2)],
      [TopicKind.End, 0, 0],
    ],
  ],
}

function serverWithNoLimit(link) {
  const service = { echo: never, stream: never, hang: () => new Promise(never) }
  return new ServerSession(link, {}, { ...methodTableOf(service), maxConcurrentCalls: 0, maxBytes: 4096 }, CLOCK)
}

export const CONVERSATIONS = Object.fromEntries(Object.entries(ENDS).map(([name, [, frames]]) => [name, frames]))

function damage(bytes, random) {
  const copy = Buffer.alloc(random(4) === 0 ? random(bytes.length + 9) : bytes.length, bytes.length > 0 ? bytes : 0)
  for (let count = random(4); count > 0 && copy.length > 0; count--)
    copy[random(copy.length)] = [random(256), 0xc0 + random(32), 0, 0xff][random(4)]
  return copy
}

/** Returns why the end dropped the connection, if it did. */
export function converse(name, frames) {
  let dropped
  const link = {
    remoteAddress: ADDRESS,
    stager: STAGER,
    tryPack: () => true,
    setPaused: never,
    cork: never,
    soon: never,
    arrivedAt: CLOCK.now(),
    checkEnded: never,
    pause: never,
    close: never,
  }
  link.destroy = (reason) => {
    dropped = reason
  }
  const { multiplexer } = (ENDS[name]?.[0] ?? { serverWithNoLimit }[name])(link)
  for (const [kind, argument, channel, body = []] of frames) {
    const data = Buffer.alloc(body.length)
    data.set(body)
    multiplexer.handleMessage(data, tagOf(kind, argument, channel))
  }
  multiplexer.handleClose(undefined)
  return dropped
}

/** Throws if a decoder fails in any way but ERR_PROTOCOL. Returns whether it refused its input. */
export function tryMutations(seed) {
  const random = seeded(seed)
  const [name, frames] = Object.entries(CONVERSATIONS)[random(4)]
  const damaged = [...frames]
  for (let count = 1 + random(2); count > 0; count--) {
    const [kind, argument, channel, body = Buffer.alloc(0)] = frames[random(frames.length)]
    const or = (right, bound) => (random(4) === 0 ? random(bound) : right)
    damaged.splice(random(damaged.length), random(2), [
      or(kind, 16),
      or(argument, 5),
      or(channel, 6),
      damage(body, random),
    ])
  }
  const refusal = converse(name, damaged)
  if (refusal && refusal.code !== 'ERR_PROTOCOL') throw new Error(`seed ${seed}`, { cause: refusal })
  assert(!('polluted' in {}))
  return refusal !== undefined
}
