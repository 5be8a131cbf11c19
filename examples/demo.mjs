// Streams a file from another process, checks its SHA-256, and measures the round trip: node demo.mjs [FILE]
// It goes through an RDMA device if this host has one, and else through loopback.
import { fork } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { open } from 'node:fs/promises'
import { connect, fabricInfo, listen } from 'weftnet'

const [CHUNK, DIGEST, PING] = [0, 1, 2]
const [MOST_ROUND_TRIPS, MOST_PING_MS] = [20_000, 2000]
const [file = process.execPath, address] = process.argv.slice(2)

async function send() {
  const connection = await connect(address)
  const hash = createHash('sha256')
  for await (const chunk of (await open(file)).createReadStream({ highWaterMark: 1 << 20 })) {
    await connection.send(chunk, CHUNK)
    hash.update(chunk)
  }
  await connection.send(hash.digest('hex'), DIGEST)
  for await (const { data } of connection) await connection.send(data, PING)
}

async function roundTrips(connection) {
  const [ping, samples] = [Buffer.alloc(64), []]
  for (const end = performance.now() + MOST_PING_MS; samples.length < MOST_ROUND_TRIPS && performance.now() < end; ) {
    const start = performance.now()
    await connection.send(ping, PING)
    await connection.receive()
    samples.push(performance.now() - start)
  }
  return samples.sort((a, b) => a - b)
}

async function receive() {
  const handle = await open(file)
  if ((await handle.stat()).isDirectory()) throw new Error(`${file} is a directory`)
  await handle.close()
  const device = fabricInfo().providers.find(({ provider }) => provider === 'verbs')
  const listener = await listen({ host: device?.host ?? '127.0.0.1', port: 0 })
  const exit = once(fork(process.argv[1], [file, `${listener.address}`]), 'exit')
  const connection = await Promise.race([
    listener.accept(),
    exit.then(() => Promise.reject(new Error('the sender failed'))),
  ])

  const [hash, start] = [createHash('sha256'), performance.now()]
  let [bytes, message] = [0, await connection.receive()]
  for (; message.tag === CHUNK; message = await connection.receive()) {
    hash.update(message.data)
    bytes += message.data.length
  }
  const [seconds, digest] = [(performance.now() - start) / 1000, hash.digest('hex')]
  if (digest !== `${message.data}`) throw new Error(`the SHA-256 is ${digest} here, and ${message.data} at the sender`)

  console.log(`provider    ${connection.transport}, libfabric ${fabricInfo().version}`)
  console.log(`file        ${file}, ${bytes.toLocaleString('en')} bytes`)
  console.log(`SHA-256     ${digest}, the same at both ends`)
  console.log(`throughput  ${(bytes / seconds / 1e6).toFixed(0)} MB/s, reading and hashing included`)
  const samples = await roundTrips(connection)
  const median = samples[samples.length >> 1] * 1000
  console.log(`round trip  ${median.toFixed(1)} µs, the median of ${samples.length} with 64 bytes`)
  await listener.close()
}

await (address ? send() : receive()).catch((error) => {
  console.error(`demo: ${error.message}`)
  process.exit(1)
})
