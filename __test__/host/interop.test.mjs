// Other programs at the other end.
import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import net from 'node:net'
import { promisify } from 'node:util'
import test from 'ava'
import { resultOf, root } from '../helpers/child.mjs'
import { freePort, MiB, manager, pattern } from '../helpers/fabric.mjs'
import { collect, dial, follow, publish, serve } from '../helpers/patterns.mjs'

const run = promisify(execFile)
/** `cargo test` builds them. */
const pingPong = `${root}target/debug/examples/ping_pong`
const tensors = `${root}target/debug/examples/tensors`

test('a Rust program calls Node, and Node calls a Rust program', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort)
  listener.on('connection', (connection) => connection.on('message', (data, tag) => connection.send(data, tag)))
  t.regex((await run(pingPong, ['connect', `127.0.0.1:${listener.address.port}`])).stdout, /^2000 round trips/)

  const rust = spawn(pingPong, ['listen', freePort])
  t.teardown(() => rust.kill())
  const connection = await owner.connect(`${(await once(rust.stdout, 'data'))[0]}`)
  for (const size of [0, 100, 5 * MiB]) {
    connection.send(pattern(size), 2 ** 40 + size)
    const { data, tag } = await connection.receive()
    t.true(data.equals(pattern(size)) && tag === 2 ** 40 + size)
  }
  const [[code]] = await Promise.all([once(rust, 'exit'), connection.close()])
  t.is(code, 0)
})

const sumOf = (numbers) => numbers.reduce((sum, number) => sum + number, 0)
const FEED = [
  ...Array.from({ length: 100 }, (_, step) => ['log.step', `${step}`]),
  [2n ** 64n - 1n, '\x07'.repeat(MiB)],
]

test('Node calls a Rust server, and subscribes to a Rust publisher', async (t) => {
  const rust = spawn(tensors, ['serve'])
  const exited = once(rust, 'exit')
  t.teardown(() => rust.kill())
  const [server, publisher] = `${(await once(rust.stdout, 'data'))[0]}`.trim().split(' ')
  const client = await dial(t, server)
  const tensor = { name: 'w', step: 2 ** 40, saved: new Date(-1), data: new Float32Array(200_000).fill(1) }
  const scaled = await client.call('scale', tensor, { headers: { factor: '2' } })
  t.deepEqual(scaled, { ...tensor, step: 2n ** 40n, data: tensor.data.map(() => 2) })
  const failure = async (request) => (await t.throwsAsync(client.call('scale', request), { code: 'ERR_REMOTE' })).cause
  t.like(await failure({ ...tensor, saved: undefined }), { name: 'Error', message: 'name a factor', code: 'E_FACTOR' })
  t.regex((await failure({ ...tensor, data: new Float64Array(1) })).message, /expected a typed array of f32/)
  async function* rows() {
    for (let row = 0; row < 100; row++) yield new Float32Array(1000).fill(row)
  }
  t.is(sumOf(await collect(client.stream('sums', rows()))), 4_950_000)

  const subscriber = await follow(t, { address: publisher })
  const subscription = await subscriber.subscribe([{ prefix: 'log.' }, 2n ** 64n - 1n], { queueBytes: 1000 })
  subscription.on('gap', () => t.fail())
  await client.call('stop')
  t.deepEqual(
    (await collect(subscription)).map(({ topic, data }) => [topic, `${data}`]),
    FEED,
  )
  t.deepEqual(await exited, [0, null])
})

test('Rust calls a Node server, and subscribes to a Node publisher', async (t) => {
  const publisher = await publish(t)
  const server = await serve(t, {
    scale(tensor, { headers }) {
      if (!headers.factor) throw Object.assign(new Error('name a factor'), { code: 22 })
      return { ...tensor, step: Number(tensor.step), data: tensor.data.map((x) => x * headers.factor) }
    },
    async *sums(rows) {
      for await (const row of rows) yield sumOf(row)
    },
    stop() {
      for (const [topic, text] of FEED) publisher.publish(topic, text)
      publisher.close({ end: true })
    },
  })
  const { stdout } = await run(tensors, ['use', `${server.address}`, `${publisher.address}`])
  const feed = FEED.map(([topic, text]) => `${topic} ${text.length}`)
  t.deepEqual(stdout.trim().split('\n'), ['w 1099511627776 true 400000', 'Some("22")', '4950000 None', ...feed])
})

test('fi_pingpong passes its data check against a raw listener', async (t) => {
  const listener = await manager(t).listen(freePort, { protocol: 'raw' })
  const sizes = []
  listener.on('connection', (connection) =>
    connection.on('message', (data) => sizes.push(data.length) && connection.send(data)),
  )
  // Its side channel: the server's address as a length, a format and a sockaddr_in; then each of its syncs answered.
  const control = net.createServer((socket) => {
    const name = Buffer.from([0, 0, 0, 16, 2, 0, 0, 0, 2, 0, 0, 0, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0])
    name.writeUInt16BE(listener.address.port, 10)
    socket.on('error', () => {}).write(name)
    socket.on('data', (data) => socket.write(`${data}`.startsWith('q') ? 'a\0' : 'cnt ok\0'))
  })
  await once(control.listen(0, '127.0.0.1'), 'listening')
  t.teardown(() => control.close())
  const options = `-p tcp -e msg -c -I 100 -S 4096 -P ${control.address().port} 127.0.0.1`
  const { stdout } = await run('fi_pingpong', options.split(' '), { timeout: 20_000 })
  t.regex(stdout, /^4k\s+100\s+=100/m)
  t.is(sizes.filter((size) => size === 4096).length, 100)
})

test('a slow raw reader neither grows nor spins', async (t) => {
  const stall = async ({ listen, connect, freePort, sleep, readAll, tell }) => {
    const listener = await listen(freePort, { protocol: 'raw', receiveWindowBytes: 1 << 20 })
    const [a, b] = [await connect(listener.address, { protocol: 'raw' }), await listener.accept()]
    const message = Buffer.alloc(60_000)
    for (let count = 0; count < 2000; count++) a.send(message)
    await sleep(1000)
    const before = process.cpuUsage()
    await sleep(2000)
    const [{ user, system }, { bytesReceived }] = [process.cpuUsage(before), b.stats()]
    const [all] = await Promise.all([readAll(b), a.close({ timeoutMs: 60_000 })])
    await tell({ share: (user + system) / 2e6, bytesReceived, count: all.length })
    await listener.close()
  }
  const { share, bytesReceived, count } = await resultOf(t, stall)
  t.log(`${(share * 100).toFixed(1)}% of a core`)
  t.true(share < 0.05 && bytesReceived < 2 * MiB)
  t.is(count, 2000)
})
