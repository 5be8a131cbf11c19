// Pulls a model file out of another process's memory by remote reads: node pull-model.mjs [FILE]
// Without a file, the server makes up 1 GiB of weights.
import { fork } from 'node:child_process'
import { createHash, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { open } from 'node:fs/promises'
import { allocate, connect, describeToken, listen } from 'weftnet'

const PIECE = 1 << 26
const [file] = process.argv.slice(2)

function sha256(data) {
  const hash = createHash('sha256')
  for (let at = 0; at < data.length; at += PIECE) hash.update(data.subarray(at, at + PIECE))
  return hash.digest('hex')
}

async function load() {
  if (!file) return allocate(1 << 30).data.fill(randomBytes(1_000_003))
  const handle = await open(file)
  const { data } = allocate((await handle.stat()).size)
  for (let at = 0; at < data.length; ) at += (await handle.read(data, at, Math.min(PIECE, data.length - at))).bytesRead
  await handle.close()
  return data
}

async function serve() {
  const weights = await load()
  const listener = await listen('127.0.0.1:0', { metadata: sha256(weights) })
  process.send(listener.address)
  const connection = await listener.accept()
  // From here on, the transfer needs no JavaScript at this end.
  await connection.send(connection.expose(weights, 'read').token)
  await connection.closed
  await listener.close()
}

function drawBar(done, total) {
  const percent = Math.floor((100 * done) / total)
  if (process.stderr.isTTY || done === total)
    process.stderr.write(`\r[${'#'.repeat(percent / 2.5).padEnd(40)}] ${percent}%${done === total ? '\n' : ''}`)
}

async function pull() {
  const server = fork(process.argv[1], process.argv.slice(2), { env: { ...process.env, SERVES_MODEL: '1' } })
  const connection = await connect((await once(server, 'message'))[0])
  const { data: token } = await connection.receive()
  const { data } = allocate(describeToken(token).byteLength)
  await connection.read(token, data, { onProgress: drawBar })
  await connection.close()
  if (sha256(data) !== `${connection.peerMetadata}`) throw new Error('the SHA-256 differs')
  console.log(`pulled ${data.length} bytes, and the SHA-256 matches`)
}

await (process.env.SERVES_MODEL ? serve() : pull())
