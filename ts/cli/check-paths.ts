// The data paths that `weftnet check` runs. Each has a source and a sink, and whichever gets the bytes checks them.
import { createHash } from 'node:crypto'
import { allocate, type Connection } from '../index'

export interface Measured {
  messages: number
  bytes: number
  seconds: number
  p50Us?: number
  p99Us?: number
}

export interface DataPath {
  /** Moves one message or transfer after another for as long as `goesOn` says, and returns how many bytes that was. */
  source(connection: Connection, goesOn: () => boolean): Promise<Omit<Measured, 'seconds'>>
  /** Returns when the source has ended, or throws at the first wrong byte. */
  sink(connection: Connection): Promise<void>
}

const [KiB, MiB] = [1 << 10, 1 << 20]
/** Around the edges of records, pages and placing. */
const SIZES = [0, 1, 7, 64, 255, 4 * KiB, 16 * KiB + 1, 64 * KiB, 65 * KiB + 1, 128 * KiB, MiB + 3, 3 * MiB]
/** Each message starts at another of these places in the noise, so that a stale, lost or repeated one shows. */
const STARTS = 4093

let noise: Buffer | undefined

function contentOf(index: number, size: number): Buffer {
  noise ??= createHash('shake256', { outputLength: 3 * MiB + STARTS }).digest()
  return noise.subarray(index % STARTS, (index % STARTS) + size)
}

function expectContent(data: Buffer, index: number, size: number): void {
  const expected = contentOf(index, size)
  if (data.equals(expected)) return
  if (data.length !== size) throw new Error(`number ${index} has ${data.length} bytes, and should have ${size}`)
  const wrongFrom = data.findIndex((byte, at) => byte !== expected[at])
  if (wrongFrom < 0) throw new Error(`number ${index} was wrong when it was handed over, and its bytes came later`)
  throw new Error(`number ${index} is wrong from byte ${wrongFrom} of ${size}`)
}

/** `move` returns how many bytes it has moved. */
async function repeat(goesOn: () => boolean, move: (index: number) => Promise<number>) {
  let [messages, bytes] = [0, 0]
  do bytes += await move(messages++)
  while (goesOn())
  return { messages, bytes }
}

function checkingSink(sizeOf: (index: number) => number): DataPath['sink'] {
  return async (connection) => {
    let index = 0
    for await (const { data, tag } of connection) {
      if (tag !== index) throw new Error(`number ${tag} came in place of number ${index}`)
      expectContent(data, index, sizeOf(index++))
    }
  }
}

function copied(sizeOf: (index: number) => number): DataPath {
  const send = (connection: Connection, index: number) =>
    connection.send(contentOf(index, sizeOf(index)), index).then(() => sizeOf(index))
  return {
    source: (connection, goesOn) => repeat(goesOn, (index) => send(connection, index)),
    sink: checkingSink(sizeOf),
  }
}

const roundTrips: DataPath = {
  async source(connection, goesOn) {
    const samples: number[] = []
    const moved = await repeat(goesOn, async (index) => {
      const start = performance.now()
      await connection.send(contentOf(index, 64))
      expectContent((await connection.receive()).data, index, 64)
      samples.push((performance.now() - start) * 1000)
      return 64
    })
    samples.sort((a, b) => a - b)
    const at = (share: number) => samples[Math.floor((samples.length - 1) * share)]
    return { ...moved, p50Us: at(0.5), p99Us: at(0.99) }
  },
  async sink(connection) {
    for await (const { data } of connection) await connection.send(data)
  },
}

const lentBuffers: DataPath = {
  source: (connection, goesOn) =>
    repeat(goesOn, async (index) => {
      const buffer = await connection.acquireBuffer()
      buffer.data.set(contentOf(index, 32 * KiB))
      await buffer.send(32 * KiB, index)
      return 32 * KiB
    }),
  sink: checkingSink(() => 32 * KiB),
}

/** A Region that holds the start of the noise. */
function noisyRegion(): Buffer {
  const { data } = allocate(MiB + STARTS)
  data.set(contentOf(0, data.length))
  return data
}

const placed: DataPath = {
  async source(connection, goesOn) {
    const region = noisyRegion()
    return repeat(goesOn, async (index) => {
      await connection.sendZeroCopy(region.subarray(index % STARTS).subarray(0, MiB))
      return MiB
    })
  },
  async sink(connection) {
    const { data } = allocate(MiB)
    const isOver = ({ code }: { code?: string }) => code === 'ERR_CLOSED'
    for (let index = 0; ; index++) {
      const received = await connection
        .receiveInto(data)
        .catch((error) => (isOver(error) ? undefined : Promise.reject(error)))
      if (!received) return
      expectContent(data.subarray(0, received.byteLength), index, MiB)
    }
  },
}

/** A sink that exposes memory, and checks it each time that a message says a write is over. `arrange` puts the bytes in the order of their source. */
function writtenSink(arrange: (data: Buffer, index: number) => Buffer): DataPath['sink'] {
  return async (connection) => {
    const { data } = allocate(MiB)
    await connection.send(connection.expose(data, 'write').token)
    for await (const { tag } of connection) {
      expectContent(arrange(data, tag), tag, MiB)
      await connection.send('')
    }
  }
}

const remoteWrites: DataPath = {
  async source(connection, goesOn) {
    const [region, { data: token }] = [noisyRegion(), await connection.receive()]
    return repeat(goesOn, async (index) => {
      await connection.write(token, region.subarray(index % STARTS).subarray(0, MiB))
      await connection.send('', index)
      await connection.receive()
      return MiB
    })
  },
  sink: writtenSink((data) => data),
}

const remoteReads: DataPath = {
  async source(connection, goesOn) {
    const [{ data }, { data: token }] = [allocate(MiB), await connection.receive()]
    return repeat(goesOn, async (index) => {
      await connection.read(token, data, { remoteOffset: index % STARTS })
      expectContent(data, index, MiB)
      return MiB
    })
  },
  async sink(connection) {
    await connection.send(connection.expose(noisyRegion(), 'read').token)
    for await (const { tag } of connection) throw new Error(`number ${tag} came, and none was sent`)
  },
}

const BLOCK = 4 * KiB
/** Where the blocks of 1 MiB start. */
const IN_ORDER = Array.from({ length: MiB / BLOCK }, (_, block) => block * BLOCK)

/** The offsets of `IN_ORDER`, in an order that depends on the batch's index. Consecutive blocks are never adjacent, so no ranges merge. */
function shuffled(index: number): number[] {
  return IN_ORDER.map((at) => (77 * at + index * BLOCK) % MiB)
}

function blocksAt(data: Buffer, offsets: number[]): Buffer {
  return Buffer.concat(offsets.map((at) => data.subarray(at, at + BLOCK)))
}

const batchedWrites: DataPath = {
  async source(connection, goesOn) {
    const [region, { data: token }] = [noisyRegion(), await connection.receive()]
    return repeat(goesOn, async (index) => {
      await connection.writeMany(token, region.subarray(index % STARTS), {
        remoteOffsets: shuffled(index),
        localOffsets: IN_ORDER,
        byteLengths: BLOCK,
        notify: { data: '', tag: index },
      })
      await connection.receive()
      return MiB
    })
  },
  sink: writtenSink((data, index) => blocksAt(data, shuffled(index))),
}

const batchedReads: DataPath = {
  async source(connection, goesOn) {
    const [{ data }, { data: token }] = [allocate(MiB), await connection.receive()]
    return repeat(goesOn, async (index) => {
      const [remoteOffsets, localOffsets] = [IN_ORDER.map((at) => at + (index % STARTS)), shuffled(index)]
      await connection.readMany(token, data, { remoteOffsets, localOffsets, byteLengths: BLOCK })
      expectContent(blocksAt(data, localOffsets), index, MiB)
      return MiB
    })
  },
  sink: remoteReads.sink,
}

export const DATA_PATHS = new Map<string, DataPath>([
  ['round trips of 64 B', roundTrips],
  ['messages of every size', copied((index) => SIZES[index % SIZES.length])],
  ['messages of 64 B', copied(() => 64)],
  ['messages of 64 KiB', copied(() => 64 * KiB)],
  ['lent buffers of 32 KiB', lentBuffers],
  ['1 MiB, Region to Region', placed],
  ['remote writes of 1 MiB', remoteWrites],
  ['remote reads of 1 MiB', remoteReads],
  ['batched writes of 4 KiB', batchedWrites],
  ['batched reads of 4 KiB', batchedReads],
])
