// Times reads and writes of scattered blocks between two processes, through each way of calling them. The Rust example `transfers`
// in crates/weftnet-bench does the same work. Usage: node bench/transfers.mjs [tcp|shm|tls...]
import { strictEqual } from 'node:assert'
import { fork } from 'node:child_process'
import { once } from 'node:events'
import { fileURLToPath } from 'node:url'
import { allocate, connect, listen } from 'weftnet'

const STORE_BYTES = 256 << 20
const BLOCKS = 2000
const BLOCK_SIZES = [256, 4096, 32768]
const ROUNDS = 5
const ROUND_MS = 200
const SETTINGS = {
  tcp: ['tcp', {}],
  shm: ['shm', {}],
  tls: ['tcp', { tls: true, secret: 'a secret that only this benchmark uses' }],
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1]

/** Distinct places, of which no two in a row are neighbours. */
function scattered(count, size, step) {
  return Array.from({ length: count }, (_, index) => ((index * step) % (STORE_BYTES / size)) * size)
}

function rangesOf(count, size) {
  return { remoteOffsets: scattered(count, size, 769), localOffsets: scattered(count, size, 1543), byteLengths: size }
}

async function serve(setting) {
  const [scheme, options] = SETTINGS[setting]
  const store = allocate(STORE_BYTES).data.fill(1)
  const listener = await listen(`${scheme}://127.0.0.1:0`, options)
  listener.on('connection', (connection) => {
    connection.send(connection.expose(store, 'readwrite').token)
    connection.on('message', (data) => connection.send(data))
  })
  process.send(listener.address.port)
  process.on('disconnect', () => process.exit())
}

/** The median milliseconds of each call. They take turns, so that drift hits them all. */
async function timeAll(calls) {
  const times = calls.map(() => [])
  for (let round = -1; round < ROUNDS; round++) {
    for (const [index, call] of calls.entries()) {
      const start = performance.now()
      let count = 0
      for (; count === 0 || performance.now() - start < ROUND_MS; count++) await call()
      if (round >= 0) times[index].push((performance.now() - start) / count)
    }
  }
  return times.map(median)
}

async function compareWays(connection, token, region, plain) {
  const rows = {}
  for (const size of BLOCK_SIZES) {
    const ranges = rangesOf(BLOCKS, size)
    const views = ranges.localOffsets.map((at) => region.subarray(at, at + size))
    const singly = (verb) => () =>
      Promise.all(ranges.remoteOffsets.map((remoteOffset, at) => connection[verb](token, views[at], { remoteOffset })))
    const ways = {
      readMany: () => connection.readMany(token, region, ranges),
      writeMany: () => connection.writeMany(token, region, ranges),
      'readMany, Buffer': () => connection.readMany(token, plain, ranges),
      'writeMany, Buffer': () => connection.writeMany(token, plain, ranges),
      'read each': singly('read'),
      'write each': singly('write'),
    }
    const times = await timeAll(Object.values(ways))
    const rates = Object.keys(ways).map((name, at) => [name, Math.round(BLOCKS / times[at])])
    rows[`${size} B`] = Object.fromEntries(rates)
  }
  console.log(`Thousands of blocks a second, ${BLOCKS} at a time:`)
  console.table(rows)
}

async function scaleUp(connection, token, region) {
  const rows = {}
  for (const count of [1, 1 << 5, 1 << 10, 1 << 15, 1 << 20]) {
    const ranges = rangesOf(count, 64)
    const times = await timeAll(['readMany', 'writeMany'].map((verb) => () => connection[verb](token, region, ranges)))
    const [read, write] = times.map((ms) => Math.round((ms * 1e6) / count))
    rows[count] = { read, write }
  }
  console.log('Nanoseconds for each range of 64 B, by the number of ranges:')
  console.table(rows)
}

async function pingBeside(connection, token, region) {
  const rows = {}
  for (const verb of ['readMany', 'writeMany']) {
    const [ranges, trips] = [rangesOf(STORE_BYTES / 4096, 4096), []]
    for (let round = 0; round < ROUNDS; round++) {
      let isOver = false
      const batch = connection[verb](token, region, ranges).then(() => (isOver = true))
      while (!isOver) {
        const start = performance.now()
        await connection.send('ping')
        await connection.receive()
        trips.push(performance.now() - start)
      }
      await batch
    }
    rows[verb] = { median: +median(trips).toFixed(2), longest: +Math.max(...trips).toFixed(2) }
  }
  console.log('Milliseconds for the round trip of a small message, during a batch of 256 MiB:')
  console.table(rows)
}

async function measure(setting) {
  const [scheme, options] = SETTINGS[setting]
  const owner = fork(fileURLToPath(import.meta.url), ['serve', setting])
  const [port] = await once(owner, 'message')
  const connection = await connect(`${scheme}://127.0.0.1:${port}`, options)
  const { data: token } = await connection.receive()
  const [region, plain] = [allocate(STORE_BYTES), Buffer.alloc(STORE_BYTES, 1)]
  await connection.read(token, region.data)
  console.log(`\n${setting}`)
  await compareWays(connection, token, region.data, plain)
  await scaleUp(connection, token, region.data)
  await pingBeside(connection, token, region.data)
  strictEqual(Buffer.compare(region.data, plain), 0)
  await connection.close()
  region.free()
  owner.disconnect()
}

const chosen = process.argv.slice(2)
if (chosen[0] === 'serve') await serve(chosen[1])
else if (chosen.every((name) => name in SETTINGS))
  for (const setting of chosen.length > 0 ? chosen : Object.keys(SETTINGS)) await measure(setting)
else throw new Error(`the settings are ${Object.keys(SETTINGS).join(', ')}`)
