// Replays the traces that the crate replays too. __test__/vectors/calls.trace describes their format.
import { readFileSync } from 'node:fs'
import test from 'ava'
import { Body } from '../../dist/channels/body.js'
import { argumentOf, channelOf, kindOf, OPEN, tagOf, u32, u64 } from '../../dist/channels/wire.js'
import { Balancer } from '../../dist/rpc/balancer.js'
import { methodTableOf } from '../../dist/rpc/method-table.js'
import { ServerSession } from '../../dist/rpc/server-session.js'
import { CallFlag } from '../../dist/rpc/wire.js'
import { Dispatcher } from '../../dist/topics/dispatcher.js'
import { PublisherSession } from '../../dist/topics/publisher-session.js'
import { SubscriptionQueue } from '../../dist/topics/subscription-queue.js'
import { SubscriptionTable } from '../../dist/topics/subscription-table.js'
import { encodeFilter, SLOW_POLICIES } from '../../dist/topics/wire.js'
import { encode } from '../../dist/values/message.js'
import { World } from '../helpers/simulation.mjs'

const HEAD_BYTES = encode(Buffer.alloc(0)).length
const MAX_BYTES = 16 << 20
const METHODS = ['single', 'streaming']
const ADDRESS = { host: 'simulated', port: 0 }
const never = () => {}
/** Stands for any observer or consumer that does nothing. */
const IDLE = new Proxy({ isFlowing: false }, { get: (known, name) => known[name] ?? never })
const valueOfLength = (length) => Buffer.alloc(length - HEAD_BYTES)
const FIELDS = {
  u32,
  u64,
  topic: encodeFilter,
  data: (length) => Buffer.alloc(length),
  value: (length) => encode(valueOfLength(length)),
}
const numberOrWord = (word) => (/^\d+$/.test(word) ? Number(word) : word)

function frameOf([kind, channel, argument, ...fields]) {
  const parts = fields.map((field) => field.split(':')).map(([type, word]) => FIELDS[type](numberOrWord(word)))
  return [Buffer.concat(parts), tagOf(kind, argument, channel)]
}

/** No field but the last is long, and that one is all zeroes. */
function describe(link, data, tag) {
  return [link, channelOf(tag), `kind ${kindOf(tag)}/${argumentOf(tag)}`, data.length, data.toString('hex', 0, 32)]
}

const byChannel = (events) => events.toSorted((a, b) => a[0].localeCompare(b[0]) || `${a[1]}`.localeCompare(`${b[1]}`))

function readCases(file) {
  const [cases, meanings] = [[], new Map()]
  const lines = readFileSync(new URL(`../vectors/${file}`, import.meta.url), 'utf8').split('\n')
  for (const [index, line] of lines.entries()) {
    const [first, ...rest] = line.split(' ')
    if (first === 'let') meanings.set(rest[0], rest.slice(1))
    else if (first === 'case') cases.push({ end: rest[0], title: rest.join(' '), steps: [] })
    else if (first !== '' && first !== '#') {
      const times = /^x\d+$/.test(rest.at(-1)) ? Number(rest.pop().slice(1)) : 1
      const words = rest.flatMap((word) => meanings.get(word) ?? word).map(numberOrWord)
      const repeats = Array.from({ length: times }, (_, at) => words.map((word) => (word === '$' ? at + 1 : word)))
      const { steps } = cases.at(-1)
      if (first === '>') steps.at(-1).expected.push(...repeats)
      else steps.push({ place: `${file}:${index + 1}: ${line}`, verb: first, repeats, expected: [] })
    }
  }
  return cases
}

/** What the user's code gives one call to send. Undefined ends its stream. */
class Script {
  #outputs = new TransformStream()
  writer = this.#outputs.writable.getWriter()
  #reader = this.#outputs.readable.getReader()

  async next() {
    return (await this.#reader.read()).value
  }

  async *items() {
    for (let item = await this.next(); item; item = await this.next()) yield item
  }
}

function serviceOf(calls, events) {
  const start = (method, request, context) => {
    const script = new Script()
    // A server times a deadline only for a method that has taken its signal.
    calls.set(calls.size + 1, { script, incoming: request, signal: context.signal })
    events.push(['run', calls.size, METHODS.indexOf(method)])
    return script
  }
  return {
    single: (request, context) => start('single', request, context).next(),
    async *streaming(request, context) {
      yield* start('streaming', request, context).items()
    },
  }
}

/** Returns a function for each verb. */
function verbsOf(end, world, events) {
  const { clock, stager } = world
  const [sessions, calls, queues] = [new Map(), new Map(), new Map()]
  const balancer = Object.assign(new Balancer(clock, IDLE), { address: ADDRESS })
  const [table, names] = [new SubscriptionTable(), encode(METHODS)]
  const terms = { ...methodTableOf(serviceOf(calls, events)), maxBytes: MAX_BYTES }
  const sources = {}
  const sourceOf = (name) => Object.assign(sources, { [name]: sources[name] ?? {} })[name]
  let dispatcher
  const linkOf = (name) => sessions.get(name).multiplexer.link
  const deliver = (name, data, tag) => sessions.get(name).multiplexer.handleMessage(data, tag)
  const give = (id, length) => void calls.get(id).script.writer.write(length && valueOfLength(length))

  function connect(name, number = 0) {
    const open = {
      server: (link) => new ServerSession(link, {}, { ...terms, maxConcurrentCalls: number }, clock),
      client: (link) => balancer.addSession(link, MAX_BYTES, IDLE),
      publisher: (link) => new PublisherSession(link, dispatcher, IDLE),
      subscriber: (link) => table.addSession(link, sourceOf(name), MAX_BYTES, IDLE),
    }
    const recorder = {
      handleMessage: (data, tag) => kindOf(tag) !== OPEN && events.push(describe(name, data, tag)),
      handleClose: (error) => error?.code === 'ERR_PROTOCOL' && events.push(['refuse', name]),
    }
    const additions = { client: [u32(number), u32(names.length), names], subscriber: [u32(number)] }[end] ?? []
    dispatcher ??= new Dispatcher(ADDRESS, clock, number || Infinity, stager)
    sessions.set(name, world.connect(open[end], () => ({ multiplexer: recorder }))[0])
    deliver(name, Buffer.concat([u32(MAX_BYTES), ...additions]), OPEN)
  }

  function call(id, method, flags, timeoutMs) {
    const [script, expectsStream] = [new Script(), (flags & CallFlag.ExpectsStream) !== 0]
    const request = flags & CallFlag.StreamsRequest ? script.items() : valueOfLength(16)
    const started = balancer.prepare(METHODS[method], request, expectsStream, { timeoutMs: timeoutMs || undefined })
    calls.set(id, { script, started, incoming: expectsStream ? started.replyItems() : started.reply().catch(never) })
    balancer.start(started)
  }

  function publish(topic, length) {
    const body = new Body([Buffer.alloc(length)])
    const isPublished = dispatcher.tryPublishSmall(topic, body.parts[0]) || dispatcher.tryPublish(topic, body)
    if (!isPublished) dispatcher.wait(topic, body, never)
  }

  function retain(topic, length) {
    const body = new Body([Buffer.alloc(length)])
    if (!dispatcher.tryPublish(topic, body, true)) dispatcher.wait(topic, body, never, true)
  }

  function subscribe(id, policy, window, topic) {
    queues.set(id, new SubscriptionQueue({ filters: [topic], policy: SLOW_POLICIES[policy], window }, IDLE, clock))
    table.add(queues.get(id), never)
  }

  return {
    connect,
    from: (name, ...frame) => deliver(name, ...frameOf(frame)),
    'back-up': (name) => Object.assign(linkOf(name), { capacity: 0, isFrozen: true }),
    flow: (name) => Object.assign(linkOf(name), { capacity: Infinity, isFrozen: false }),
    outage: (name) => Object.assign(linkOf(name), { isInOutage: true }),
    resume: (name) => Object.assign(linkOf(name), { isInOutage: false }),
    lose: (name) => linkOf(name).destroy(new Error('lost')),
    wait: (ms) => world.sleep(ms),
    call,
    yield: give,
    end: give,
    return: give,
    read: (id) => (end === 'subscriber' ? queues.get(id).read(never) : calls.get(id).incoming.next().catch(never)),
    cancel: (id) => calls.get(id).started.abort(new Error('cancelled')),
    drain: (name) => sessions.get(name).drain(),
    publish,
    retain,
    finish: (name) => sessions.get(name).finish(true),
    subscribe,
    unsubscribe: (id) => table.remove(queues.get(id)),
  }
}

for (const { end, title, steps } of ['calls.trace', 'topics.trace'].flatMap(readCases)) {
  test(`a ${title}`, async (t) => {
    const [world, events] = [Object.assign(new World(1), { stepMs: 0 }), []]
    const verbs = verbsOf(end, world, events)
    for (const { place, verb, repeats, expected } of steps) {
      for (const words of repeats) {
        verbs[verb](...words)
        // Nothing else gets to run after a publish, so its frames must be with the link already.
        if (verb !== 'publish') await world.run(verb === 'wait' ? words[0] : 0)
        for (const link of world.links) while (link.canStep) link.step()
      }
      const eventOf = ([first, ...rest]) =>
        /^[A-Z]$/.test(first) ? describe(first, ...frameOf(rest)) : [first, ...rest]
      t.deepEqual(byChannel(events.splice(0)), byChannel(expected.map(eventOf)), place)
    }
  })
}
