// One end of the conversation in host/conversation.test.mjs. `crates/weftnet-interop` is the same in Rust.
// Usage: node conversation.mjs connection|mesh [ADDRESS...]. With no address it listens, and prints where.
import assert from 'node:assert/strict'
import { once } from 'node:events'
import { allocate, connect, describeToken, listen, Mesh } from 'weftnet'

const [kind, ...to] = process.argv.slice(2)

const RAILS = ['tcp://127.0.0.1:0', 'tcp://127.0.0.2:0']
const SIZES = [0, 1, 1000, 70_000, 3 << 20]
const LARGE = 3 << 20
const options = { secret: 'the same in both languages', metadata: 'interop' }

const pattern = (length, seed) => Buffer.alloc(length).map((_, at) => (at + seed) % 251)
const regionOf = (bytes) => allocate(bytes.length).data.fill(bytes)
const nextText = async (connection) => `${(await connection.receive()).data}`

async function exchangeMessages(connection) {
  for (const size of SIZES) await connection.send(pattern(size, 1), size * 2 ** 20)
  for (const size of SIZES) {
    const { data, tag } = await connection.receive()
    assert(data.equals(pattern(size, 1)) && tag === size * 2 ** 20)
  }
}

async function sendPlaced(connection) {
  assert.equal(await nextText(connection), 'ready')
  await connection.sendZeroCopy(regionOf(pattern(LARGE, 2)), { tag: 7 })
}

async function receivePlaced(connection) {
  const [{ data: target }, expected] = [allocate(LARGE), pattern(LARGE, 2)]
  const receiving = connection.receiveInto(target)
  connection.send('ready')
  // With this thread blocked, only placing can fill the target.
  for (const limit = Date.now() + 30_000; !target.equals(expected); assert(Date.now() < limit))
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10)
  assert.deepEqual(await receiving, { byteLength: LARGE, tag: 7 })
}

async function exchangeRemoteMemory(connection) {
  const exposed = regionOf(pattern(LARGE, 3))
  const exposure = connection.expose(exposed, 'readwrite')
  await connection.send(exposure.token)
  const { data: token } = await connection.receive()
  const copy = Buffer.alloc(describeToken(token).byteLength)
  await connection.read(token, copy)
  assert(copy.equals(pattern(LARGE, 3)))
  await connection.write(token, pattern(LARGE, 4))
  await connection.send('written')
  assert.equal(await nextText(connection), 'written')
  await exposure.revoke()
  assert(exposed.equals(pattern(LARGE, 4)))
}

async function meet() {
  if (kind === 'connection' && to.length > 0) return { connection: await connect(to, options) }
  const server = await (kind === 'mesh' ? Mesh.listen(RAILS[0], options) : listen(RAILS, options))
  if (to.length > 0) return { server, connection: await server.peer(to) }
  console.log((server.addresses ?? [server.address]).map((address) => `tcp://${address}`).join(' '))
  const [connection] = await once(server, 'connection')
  return { server, connection }
}

const { server, connection } = await meet()
assert.equal(`${connection.peerMetadata}`, 'interop')
await exchangeMessages(connection)
for (const step of to.length > 0 ? [sendPlaced, receivePlaced] : [receivePlaced, sendPlaced]) await step(connection)
await exchangeRemoteMemory(connection)
const rails = connection.stats().rails.filter((rail) => rail.bytesSent > 100_000).length
await connection.close()
await server?.close()
console.log(`closed; rails used: ${rails}`)
