// A KV cache that inference workers share: node kv-cache.mjs
//
// The cache process owns a pool of blocks, and knows which block of a prompt is in which slot. A worker asks it where its prompt's
// blocks are, fetches those that are cached with one `readMany`, computes the rest, and stores those with one `writeMany`. The
// write's notice tells the cache that the new slots are whole, so no worker ever fetches a half-written block.
import { fork } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { allocate, connect, decode, encode, listen } from 'weftnet'

const BLOCK_BYTES = 32 << 10
const SLOTS = 1024
const [LOOKUP, STORED] = [1, 2]

async function serveCache() {
  const pool = allocate(SLOTS * BLOCK_BYTES).data
  const slotOfKey = new Map()
  // A pool that has been in use hands its slots out in no order.
  const freeSlots = Array.from({ length: SLOTS }, (_, index) => (index * 389) % SLOTS)
  const listener = await listen('127.0.0.1:0')
  listener.on('connection', (connection) => {
    // The slots that this worker has been given to fill. With the pool full, it gets none, and keeps its blocks to itself.
    const reserved = new Set()
    const placeOf = (key) => {
      const [isCached, slot] = [slotOfKey.has(key), slotOfKey.get(key) ?? freeSlots.pop()]
      if (!isCached && slot !== undefined) reserved.add(slot)
      return { key, isCached, slot }
    }
    const commit = ({ key, slot }) => {
      if (!reserved.delete(slot)) return
      // Another worker may have stored the block meanwhile.
      if (slotOfKey.has(key)) freeSlots.push(slot)
      else slotOfKey.set(key, slot)
    }
    connection.on('close', () => freeSlots.push(...reserved))
    connection.send(connection.expose(pool, 'readwrite').token)
    connection.on('message', (data, tag) => {
      if (tag === LOOKUP) connection.send(encode(decode(data).map(placeOf)))
      if (tag === STORED) decode(data).forEach(commit)
    })
  })
  process.send(listener.address)
  await once(process, 'message')
  await listener.close()
  process.send(slotOfKey.size, () => process.disconnect())
}

/** Stands in for the model: the attention keys and values of one block of a prompt. */
const compute = (key) => createHash('shake128', { outputLength: BLOCK_BYTES }).update(key).digest()

function rangesOf(places) {
  return {
    remoteOffsets: places.map(({ slot }) => slot * BLOCK_BYTES),
    localOffsets: places.map(({ index }) => index * BLOCK_BYTES),
    byteLengths: BLOCK_BYTES,
  }
}

async function prefill(connection, token, keys) {
  await connection.send(encode(keys), LOOKUP)
  const places = decode((await connection.receive()).data).map((place, index) => ({ ...place, index }))
  const [cached, missing] = [true, false].map((wanted) => places.filter(({ isCached }) => isCached === wanted))
  const region = allocate(keys.length * BLOCK_BYTES)

  await connection.readMany(token, region.data, rangesOf(cached))
  for (const { key, index } of missing) region.data.set(compute(key), index * BLOCK_BYTES)
  const toStore = missing.filter(({ slot }) => slot !== undefined)
  await connection.writeMany(token, region.data, {
    ...rangesOf(toStore),
    notify: { data: encode(toStore), tag: STORED },
  })

  if (!region.data.equals(Buffer.concat(keys.map(compute)))) throw new Error('a block from the cache is wrong')
  region.free()
  return { fetched: cached.length, computed: missing.length }
}

async function runWorker() {
  const cache = fork(process.argv[1], { env: { ...process.env, SERVES_CACHE: '1' } })
  const connection = await connect((await once(cache, 'message'))[0])
  const { data: token } = await connection.receive()
  // Each turn of a conversation repeats the blocks of the turns before it.
  const turns = [512, 640, 768].map((length) => Array.from({ length }, (_, index) => `conversation 7, block ${index}`))
  let [fetched, computed] = [0, 0]
  for (const keys of turns) {
    const counts = await prefill(connection, token, keys)
    fetched += counts.fetched
    computed += counts.computed
  }
  await connection.close()
  cache.send('stop')
  const [held] = await once(cache, 'message')
  console.log(`${turns.length} requests computed ${computed} blocks and fetched ${fetched}; the cache holds ${held}`)
}

await (process.env.SERVES_CACHE ? serveCache() : runWorker())
