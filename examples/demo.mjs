// Streams a file from another process, checks its SHA-256, and measures the round trip: node demo.mjs [FILE]
import { fork } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { open } from 'node:fs/promises'
import { connect, fabricInfo, listen } from 'weftnet'

const [CHUNK, DIGEST, PING] = [0, 1, 2]
const ROUND_TRIPS = 20_000
const [file = process.execPath, port] = process.argv.slice(2)

async function send() {
  const connection = await connect(`127.0.0.1:${port}`)
  const hash = createHash('sha256')
  for await (const chunk of (await open(file)).createReadStream({ highWaterMark: 1 << 20 })) {
    await connection.send(chunk, CHUNK)
    hash.update(chunk)
  }
  await connection.send(hash.digest('hex'), DIGEST)
  for await (const { data } of connection) await connection.send(data, PING)
}

async function medianRoundTrip(connection) {
  const [ping, samples] = [Buffer.alloc(64), []]
  while (samples.length < ROUND_TRIPS) {
    const start = performance.now()
    await connection.send(ping, PING)
    await connection.receive()
    samples.push(performance.now() - start)
  }
  return samples.sort((a, b) => a - b)[ROUND_TRIPS >> 1] * 1000
}

async function receive() {
  const handle = await open(file)
  if ((await handle.stat()).isDirectory()) throw new Error(`${file} is a directory`)
  await handle.close()
  const listener = await listen('127.0.0.1:0')
  const exit = once(fork(process.argv[1], [file, listener.address.port]), 'exit')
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

  console.log(`provider    ${connection.remoteAddress.provider}, libfabric ${fabricInfo().version}`)
  console.log(`file        ${file}, ${bytes.toLocaleString('en')} bytes`)
  console.log(`SHA-256     ${digest}, the same at both ends`)
  console.log(`throughput  ${(bytes / seconds / 1e6).toFixed(0)} MB/s, reading and hashing included`)
  console.log(
    `round trip  ${(await medianRoundTrip(connection)).toFixed(1)} µs, the median of ${ROUND_TRIPS} with 64 bytes`,
  )
  await listener.close()
}

await (port ? send() : receive()).catch((error) => {
  console.error(`demo: ${error.message}`)
  process.exit(1)
})
