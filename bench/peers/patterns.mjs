// Calls and topics in weftnet, and in what a Node user would pick instead, over loopback.
//
//   node patterns.mjs PEER call|calls|beside-bulk|fan-out SIZE SECONDS PROVIDER
//
//   call         one echo at a time
//   calls        64 callers at once
//   beside-bulk  one echo each millisecond, while four callers fetch 32 MiB each on the same client
//   fan-out      100 topics to two subscriber processes that take them all, with nothing dropped
//
// It starts its own servers and subscribers, and prints one JSON line. Only weftnet heeds the provider.
import { fork, spawn } from 'node:child_process'
import { once } from 'node:events'
import { createRequire } from 'node:module'
import { setTimeout as sleep } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'

const HOST = '127.0.0.1'
const CALLERS = 64
const SUBSCRIBERS = 2
const TOPICS = Array.from({ length: 100 }, (_, index) => `t.${index}`)
const [PLAIN, BULK, HELLO, LAST] = [0, 1, 2, 3]
/** `scripts/bench` puts gRPC and NATS here. */
const INSTALLED = fileURLToPath(new URL('../../target/bench-peers/', import.meta.url))
const load = createRequire(INSTALLED)
const [peer, test, size, seconds, provider, role, port] = process.argv.slice(2).map((a) => (Number.isNaN(+a) ? a : +a))

let bulk
/** The bulk reply never changes, so weftnet may be lent it, as gRPC in effect is. */
function answer(request, lend = (view) => view) {
  if (request[0] !== BULK) return request
  bulk ??= Buffer.alloc(32 << 20, 7)
  return lend(bulk)
}

function adopt(child) {
  process.on('exit', () => child.kill('SIGKILL'))
  return child
}

const start = (...more) =>
  adopt(fork(process.argv[1], [peer, test, size, seconds, provider, ...more]).on('exit', () => process.exit(1)))

// serve() -> port; dial(port) -> call(request); publisher() -> { port, publish(topic, data) -> a promise to await, or
// undefined }; subscribe(port, onMessage).
const peers = {
  weftnet(serveOptions) {
    const { RpcServer, RpcClient, Publisher, Subscriber, lend } = createRequire(import.meta.url)('weftnet')
    const at = (port) => `${provider}://${HOST}:${port}`
    return {
      serve: async () =>
        (await RpcServer.listen(at(0), { answer: (request) => answer(request, lend) }, serveOptions)).address.port,
      async dial(port) {
        const client = await RpcClient.connect(at(port))
        return (request) => client.call('answer', request)
      },
      async publisher() {
        const publisher = await Publisher.listen(at(0))
        const publish = (topic, data) =>
          publisher.tryPublish(topic, data) ? undefined : publisher.publish(topic, data)
        return { port: publisher.address.port, publish }
      },
      async subscribe(port, onMessage) {
        const subscriber = await Subscriber.connect(at(port))
        const subscription = await subscriber.subscribe(TOPICS)
        subscription.on('message', onMessage).on('gap', () => {})
      },
    }
  },

  /** Two layers of the usual kinds: a guard that reads the context and hands a value on, and a counter. */
  'weftnet-middleware'() {
    const counts = { over: 0 }
    const guard = async (context, next) => {
      context.state.user = context.headers.user ?? 'guest'
      await next()
    }
    const count = async (_, next) => {
      try {
        await next()
      } finally {
        counts.over++
      }
    }
    return peers.weftnet({ use: [guard, count] })
  },

  grpc() {
    const grpc = load('@grpc/grpc-js')
    const same = (bytes) => bytes
    const codec = {
      requestSerialize: same,
      requestDeserialize: same,
      responseSerialize: same,
      responseDeserialize: same,
    }
    const service = { answer: { path: '/yardstick/answer', ...codec } }
    const options = { 'grpc.max_receive_message_length': -1, 'grpc.enable_http_proxy': 0 }
    const promised = (run) =>
      new Promise((resolve, reject) => run((error, value) => (error ? reject(error) : resolve(value))))
    return {
      serve() {
        const server = new grpc.Server(options)
        server.addService(service, { answer: ({ request }, reply) => reply(null, answer(request)) })
        return promised((done) => server.bindAsync(`${HOST}:0`, grpc.ServerCredentials.createInsecure(), done))
      },
      dial(port) {
        const Client = grpc.makeGenericClientConstructor(service, 'yardstick')
        const client = new Client(`${HOST}:${port}`, grpc.credentials.createInsecure(), options)
        return (request) => promised((done) => client.answer(request, done))
      },
    }
  },

  zeromq() {
    const { Router, Dealer, Publisher, Subscriber } = load('zeromq')
    const bind = async (socket) => {
      await socket.bind(`tcp://${HOST}:*`)
      return Number(socket.lastEndpoint.split(':').pop())
    }
    const each = async (socket, take) => {
      for await (const frames of socket) await take(frames)
    }
    return {
      serve() {
        const router = new Router()
        each(router, ([from, id, request]) => router.send([from, id, answer(request)]))
        return bind(router)
      },
      dial(port) {
        // With no timeout, a send that has room is done at once, so sends may overlap.
        const dealer = new Dealer({ sendTimeout: 0 })
        const waiting = new Map()
        let next = 0
        dealer.connect(`tcp://${HOST}:${port}`)
        each(dealer, ([id, reply]) => {
          waiting.get(+id)(reply)
          waiting.delete(+id)
        })
        return (request) =>
          new Promise((resolve) => {
            waiting.set(next, resolve)
            dealer.send([String(next++), request])
          })
      },
      async publisher() {
        // No limit on its queues is how it drops nothing.
        const publisher = new Publisher({ sendHighWaterMark: 0 })
        return { port: await bind(publisher), publish: (topic, data) => publisher.send([topic, data]) }
      },
      subscribe(port, onMessage) {
        const subscriber = new Subscriber({ receiveHighWaterMark: 0 })
        subscriber.connect(`tcp://${HOST}:${port}`)
        subscriber.subscribe(...TOPICS)
        each(subscriber, ([, data]) => onMessage(data))
      },
    }
  },

  nats() {
    const open = (port) => load('@nats-io/transport-node').connect({ servers: `${HOST}:${port}` })
    return {
      async broker() {
        const { stderr } = adopt(spawn(`${INSTALLED}usr/sbin/nats-server`, ['-a', HOST, '-p', '-1']))
        for (let log = ''; ; log += await once(stderr, 'data')) {
          const found = /client connections on \S+:(\d+)/.exec(log)
          if (!found) continue
          stderr.resume()
          return Number(found[1])
        }
      },
      async serve(port) {
        const nats = await open(port)
        nats.subscribe('answer', { callback: (_, message) => message.respond(answer(message.data)) })
        await nats.flush()
        return port
      },
      async dial(port) {
        const nats = await open(port)
        return async (request) => (await nats.request('answer', request, { timeout: 10_000 })).data
      },
      async publisher(port) {
        const nats = await open(port)
        let bytes = 0
        const publish = (topic, data) => {
          nats.publish(topic, data)
          bytes += data.length
          if (bytes < 1 << 18) return undefined
          bytes = 0
          return nats.flush()
        }
        return { port, publish }
      },
      async subscribe(port, onMessage) {
        const nats = await open(port)
        for (const topic of TOPICS) nats.subscribe(topic, { callback: (_, { data }) => onMessage(data) })
      },
    }
  },
}

/** Keeps `callers` loops calling for the run's time, and returns each call's microseconds in order. */
async function keepCalling(call, callers, request, replySize, pauseMs) {
  const end = performance.now() + seconds * 1000
  const samples = []
  const loop = async () => {
    for (let began = performance.now(); began < end; began = performance.now()) {
      const reply = await call(request)
      if (reply.length !== replySize) throw new Error(`a reply has ${reply.length} bytes, not ${replySize}`)
      samples.push((performance.now() - began) * 1000)
      if (pauseMs) await sleep(pauseMs)
    }
  }
  await Promise.all(Array.from({ length: callers }, loop))
  return samples
}

async function measureCalls(system, broker) {
  const [port] = await once(start('server', broker), 'message')
  const call = await system.dial(port)
  const small = () =>
    keepCalling(call, test === 'calls' ? CALLERS : 1, Buffer.alloc(size, PLAIN), size, +(test === 'beside-bulk'))
  await small()
  const began = performance.now()
  const [samples, large] = await Promise.all([
    small(),
    test === 'beside-bulk' ? keepCalling(call, 4, Buffer.of(BULK), 32 << 20) : [],
  ])
  const took = (performance.now() - began) / 1000
  const sorted = Float64Array.from(samples).sort()
  return {
    p50Us: sorted[sorted.length >> 1],
    p99Us: sorted[Math.floor(sorted.length * 0.99)],
    messagesPerSecond: Math.round(samples.length / took),
    bulkMegabytesPerSecond: Math.round((large.length * (32 << 20)) / took / 1e6),
  }
}

async function measureFanOut(system, broker) {
  const { port, publish } = await system.publisher(broker)
  const subscribers = Array.from({ length: SUBSCRIBERS }, () => start('subscriber', port))
  const reports = () => Promise.all(subscribers.map(async (child) => (await once(child, 'message'))[0]))
  let isReady = false
  reports().then(() => {
    isReady = true
  })
  while (!isReady) {
    await publish(TOPICS.at(-1), Buffer.of(HELLO))
    await sleep(20)
  }

  const counts = reports()
  const data = Buffer.alloc(size, PLAIN)
  const began = performance.now()
  let count = 0
  for (; performance.now() < began + seconds * 1000; count += TOPICS.length) {
    for (const topic of TOPICS) {
      const wait = publish(topic, data)
      if (wait) await wait
    }
  }
  await publish(TOPICS.at(-1), Buffer.of(LAST))
  for (const arrived of await counts) if (arrived !== count) throw new Error(`published ${count}, ${arrived} arrived`)
  return { messagesPerSecond: Math.round(count / ((performance.now() - began) / 1000)) }
}

function subscribe(system) {
  let count = 0
  let isReady = false
  return system.subscribe(port, (data) => {
    if (data[0] === PLAIN) count++
    else if (data[0] === LAST || !isReady) process.send(count)
    isReady = true
  })
}

const system = peers[peer]()
process.on('disconnect', () => process.exit()).on('SIGTERM', () => process.exit(1))
if (role === 'server') process.send(await system.serve(port))
else if (role === 'subscriber') await subscribe(system)
else {
  const result = await (test === 'fan-out' ? measureFanOut : measureCalls)(system, (await system.broker?.()) ?? 0)
  console.log(JSON.stringify(result))
  process.exit()
}
