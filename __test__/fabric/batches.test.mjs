// Batched reads and writes, and the notices of transfers.
import test from 'ava'
import { peer } from '../helpers/child.mjs'
import {
  codeOf,
  hasDevice,
  isPending,
  MiB,
  manager,
  pair,
  pattern,
  readAll,
  seeded,
  until,
} from '../helpers/fabric.mjs'
import { exposeAndBlock } from '../helpers/owners.mjs'

const SIZE = 2 * MiB
const TLS = { tls: true, secret: 'only this test knows it' }
const TINY_PAGES = { receiveBuffers: { count: 8, size: 256 } }

/** Ranges that cover no byte twice at either end. Some are empty, and some continue the one before. */
function randomRanges(random, count, size) {
  const cuts = [...Array.from({ length: count }, () => random(size)), size].sort((a, b) => a - b)
  const pieces = cuts.slice(1).map((end, index) => [cuts[index], end - cuts[index]])
  for (let swaps = 0; swaps < count / 3; swaps++) {
    const [one, other] = [random(count), random(count)]
    ;[pieces[one], pieces[other]] = [pieces[other], pieces[one]]
  }
  const ranges = { remoteOffsets: [], localOffsets: [], byteLengths: [] }
  let end = 0
  for (const [offset, length] of pieces) {
    end += length
    if (random(8) === 0) continue
    ranges.remoteOffsets.push(offset)
    ranges.localOffsets.push(end - length)
    ranges.byteLengths.push(length)
  }
  return ranges
}

/** What the ranges leave in zeroed memory. */
function moved(source, from, to, lengths) {
  const target = Buffer.alloc(source.length)
  for (const [index, length] of lengths.entries()) source.copy(target, to[index], from[index], from[index] + length)
  return target
}

for (const [name, options, rails, size] of [
  ['one rail', {}, 1, SIZE],
  ['two rails', {}, 2, SIZE],
  ['tls', TLS, 1, SIZE],
  ['tiny pages', TINY_PAGES, 1, 20_000],
]) {
  test(`batches move their ranges and nothing else, staged or not, with ${name}`, async (t) => {
    const [a, b, , owner] = await pair(t, options, options, { rails })
    const [exposed, random] = [owner.allocate(size).data, seeded(rails + size)]
    const { token } = a.expose(exposed, 'readwrite')
    for (const memory of [Buffer.alloc(size), owner.allocate(size).data]) {
      for (const count of [1, 3, 40, 3000]) {
        const [ranges, source, progress] = [randomRanges(random, count, size), pattern(size, count), []]
        const { remoteOffsets, localOffsets, byteLengths } = ranges
        exposed.fill(0)
        memory.set(source)
        const writing = b.writeMany(token, memory, { ...ranges, notify: { data: 'written', tag: count } })
        t.deepEqual(await a.receive(), { data: Buffer.from('written'), tag: count })
        t.true(exposed.equals(moved(source, localOffsets, remoteOffsets, byteLengths)))
        await writing

        exposed.set(source)
        const onProgress = (...both) => progress.push(both)
        const reading = b.readMany(token, memory.fill(0), { ...ranges, onProgress, notify: { data: 'read' } })
        // The notice says that the owner may change its memory.
        t.is(`${(await a.receive()).data}`, 'read')
        exposed.fill(0xee)
        await reading
        t.true(memory.equals(moved(source, remoteOffsets, localOffsets, byteLengths)))
        const total = byteLengths.reduce((sum, length) => sum + length, 0)
        t.deepEqual(progress.at(-1), total > 0 ? [total, total] : undefined)
      }
    }
    t.true(b.stats().rails.every((rail) => rail.bytesReceived > size / 20))
  })
}

test('a bad range is named by its index, and nothing moves', async (t) => {
  const [a, b, , owner] = await pair(t)
  const [exposed, local] = [owner.allocate(100).data, Buffer.alloc(50, 1)]
  const { token } = a.expose(exposed, 'readwrite')
  const detached = Uint32Array.of(0)
  structuredClone(detached, { transfer: [detached.buffer] })
  const good = { remoteOffsets: [0, 10, 96], localOffsets: [0, 20, 46], byteLengths: 4, notify: { data: 'never' } }
  for (const [bad, instanceOf, message] of [
    [{ remoteOffsets: [0, 10, 97] }, RangeError, /range 2 has 4 bytes at offset 97.* 100 bytes that the peer/],
    [{ localOffsets: [0, 47, 0] }, RangeError, /range 1 has 4 bytes at offset 47.* 50 bytes of local/],
    [{ byteLengths: [4, 2 ** 53 - 1, 4] }, RangeError, /range 1 /],
    [{ remoteOffsets: [0, -1, 0] }, RangeError, /remoteOffsets\[1\] must be an integer/],
    [{ localOffsets: Float64Array.of(0, 0, 0.5) }, RangeError, /localOffsets\[2\] must be an integer/],
    [{ byteLengths: [Number.NaN, 1, 1] }, RangeError, /byteLengths\[0\] must be an integer/],
    [{ byteLengths: -1 }, RangeError, /byteLengths must be an integer/],
    [{ localOffsets: [0, 20] }, RangeError, /localOffsets must have the length of remoteOffsets, which is 3, not 2/],
    [{ remoteOffsets: { length: 2 ** 20 + 1 } }, RangeError, /length of remoteOffsets .* to 1048576/],
    [{ remoteOffsets: [0, '10', 20] }, TypeError, /remoteOffsets\[1\] must be a number/],
    [{ remoteOffsets: BigUint64Array.of(0n, 1n, 2n) }, TypeError, /remoteOffsets\[0\] must be a number/],
    [{ localOffsets: undefined }, TypeError, /localOffsets must be an array/],
    [{ byteLength: 4 }, TypeError, /unknown option 'byteLength'/],
    [{ notify: Buffer.from('done') }, TypeError, /notify must be { data, tag }/],
    [{ remoteOffsets: detached, localOffsets: detached }, TypeError, /memory of remoteOffsets has been detached/],
    [{ notify: { data: {} } }, TypeError, /data must be a string/],
    [{ notify: { data: '', tag: -1 } }, RangeError, /notify.tag/],
  ]) {
    for (const verb of ['readMany', 'writeMany'])
      await t.throwsAsync(b[verb](token, local, { ...good, ...bad }), { instanceOf, message })
  }
  await t.throwsAsync(b.readMany(token, local), { instanceOf: TypeError, message: /ranges must be { remoteOffsets/ })
  await b.readMany(token, local, { remoteOffsets: [], localOffsets: [], byteLengths: 4, notify: { data: 'empty' } })
  t.is(`${(await a.receive()).data}`, 'empty')
  t.true(exposed.equals(Buffer.alloc(100)) && local.equals(Buffer.alloc(50, 1)))
})

test('the lists and the notice may be reused as soon as the call returns', async (t) => {
  const [a, b, , owner] = await pair(t)
  const exposed = owner.allocate(8).data
  const { token } = a.expose(exposed, 'write')
  const [remoteOffsets, localOffsets, note] = [Uint32Array.of(6, 0), [0, 2], Buffer.from('first')]
  const ranges = { remoteOffsets, localOffsets, byteLengths: 2, notify: { data: [note, note] } }
  const writing = b.writeMany(token, Buffer.from('abcd'), ranges)
  for (const list of [remoteOffsets, localOffsets, note]) list.fill(1)
  await writing
  t.deepEqual([`${(await a.receive()).data}`, `${exposed}`], ['firstfirst', 'cd\0\0\0\0ab'])
})

test('a transfer that fails sends no notice, and a notice that could never be sent moves nothing', async (t) => {
  const [a, b, , owner] = await pair(t, { maxMessageSize: 100 }, {})
  const [exposed, untouched] = [owner.allocate(SIZE).data, owner.allocate(10).data]
  const [open, revoked, small] = [exposed, exposed, untouched].map((memory) => a.expose(memory, 'write'))
  await revoked.revoke()
  const [source, notify, abort] = [pattern(SIZE), { data: 'never' }, new AbortController()]
  const onProgress = (done, total) => {
    if (done === total) throw new RangeError('enough')
  }
  const calls = [
    b.write(revoked.token, source, { notify }),
    b.read(open.token, source, { notify }),
    b.write(open.token, source, { notify, signal: abort.signal }),
    b.write(open.token, source, { notify, onProgress }),
    b.write(small.token, source.subarray(0, 10), { notify: { data: Buffer.alloc(101) } }),
  ].map(codeOf)
  abort.abort(new TypeError('enough'))
  t.deepEqual(await Promise.all(calls), [
    'ERR_REMOTE_ACCESS',
    'ERR_REMOTE_ACCESS',
    'TypeError',
    'RangeError',
    'EMSGSIZE',
  ])
  await b.end()
  t.deepEqual([await readAll(a), untouched.some(Boolean)], [[], false])
})

test('a notice that cannot be sent in time fails the call, and says that the bytes have moved', async (t) => {
  const [a, b, , owner] = await pair(t, { receiveWindowBytes: 4096 })
  const exposed = owner.allocate(1).data
  const { token } = a.expose(exposed, 'write')
  while (b.trySend(Buffer.alloc(1000)));
  const [abort, notify] = [new AbortController(), { data: Buffer.alloc(1000) }]
  const writing = b.write(token, Buffer.of(1), { notify, signal: abort.signal })
  await until(() => exposed[0] === 1)
  t.true(await isPending(writing))
  abort.abort(new RangeError('enough'))
  t.is(await codeOf(writing), 'RangeError')
  const late = b.write(token, Buffer.of(2), { notify, timeoutMs: 1500 })
  await t.throwsAsync(late, { code: 'ETIMEDOUT', message: /every byte has moved, but the notice was not sent/ })
  t.is(exposed[0], 2)
})

for (const verb of ['end', 'close']) {
  test(`${verb} waits for the notices of earlier transfers, and refuses later ones`, async (t) => {
    const [a, b, , owner] = await pair(t)
    const exposed = owner.allocate(SIZE).data
    const { token } = a.expose(exposed, 'write')
    await b.send('before')
    const writing = b.write(token, pattern(SIZE), { notify: { data: 'written' } })
    const ending = b[verb]()
    const late = [b.send('late'), b.write(token, Buffer.alloc(1), { notify: { data: 'late' } })].map(codeOf)
    t.deepEqual((await readAll(a)).map(String), ['before', 'written'])
    t.deepEqual(await Promise.all([writing, ending, ...late]), [undefined, undefined, 'ERR_CLOSED', 'ERR_CLOSED'])
    t.true(exposed.equals(pattern(SIZE)))
  })
}

test('the largest batch works while the owner’s JavaScript is blocked', async (t) => {
  // A device takes an operation for each range, and an emulated one is slow at that.
  const count = hasDevice ? 1 << 13 : 1 << 20
  const [, connection] = await peer(t, manager(t), exposeAndBlock)
  const [{ data: token }, odd, expected] = [await connection.receive(), Buffer.alloc(count), pattern(SIZE)]
  const localOffsets = Uint32Array.from({ length: count }, (_, index) => index)
  const ranges = (first) => ({ remoteOffsets: localOffsets.map((at) => 2 * at + first), localOffsets, byteLengths: 1 })
  await connection.readMany(token, odd, ranges(1))
  await connection.writeMany(token, odd, ranges(0))
  const whole = Buffer.alloc(SIZE)
  await connection.read(token, whole)
  for (const at of localOffsets) expected[2 * at] = expected[2 * at + 1]
  t.true(whole.equals(expected))
})

test('a long batch holds up neither a small message nor a small read', async (t) => {
  const [a, b, , owner] = await pair(t)
  const { token } = a.expose(owner.allocate(SIZE).data, 'readwrite')
  a.on('message', (data) => a.send(data))
  const offsets = Array.from({ length: 4096 }, (_, index) => (index % 8) << 18)
  for (const verb of ['readMany', 'writeMany']) {
    const [abort, memory] = [new AbortController(), owner.allocate(SIZE)]
    const ranges = { remoteOffsets: offsets, localOffsets: offsets.toReversed(), byteLengths: 1 << 18 }
    const { promise: moving, resolve: onProgress } = withResolvers()
    const batch = b[verb](token, memory.data, { ...ranges, onProgress, signal: abort.signal })
    await moving
    await Promise.all([b.send('ping'), b.receive(), b.read(token, Buffer.alloc(1))])
    // Had either waited for the batch's 1 GiB, it would be too late to cancel that.
    abort.abort(new Error('cancelled in time'))
    await t.throwsAsync(batch, { message: 'cancelled in time' })
    memory.free()
  }
})

test('a small staged read does not wait for large ones that hold all the staging memory', async (t) => {
  const [a, b, , owner] = await pair(t)
  const { token } = a.expose(owner.allocate(SIZE).data, 'readwrite')
  const [offsets, source, abort] = [Array(512).fill(0), Buffer.alloc(SIZE), new AbortController()]
  const ranges = { remoteOffsets: offsets, localOffsets: offsets, byteLengths: SIZE, signal: abort.signal }
  await b.write(token, source)
  const batches = Array.from({ length: hasDevice ? 4 : 160 }, () => codeOf(b.writeMany(token, source, ranges)))
  await b.read(token, Buffer.alloc(1))
  await b.read(token, Buffer.alloc(1))
  abort.abort(new RangeError('cancelled in time'))
  t.deepEqual(new Set(await Promise.all(batches)), new Set(['RangeError']))
})

function withResolvers() {
  let resolve
  return { promise: new Promise((given) => (resolve = given)), resolve }
}

test('single calls that are made together share their pages and barriers', async (t) => {
  const [a, b, , owner] = await pair(t)
  const [exposed, local] = [owner.allocate(64_000).data, owner.allocate(64_000).data]
  const { token } = a.expose(exposed, 'readwrite')
  const each = (verb) => {
    const call = (_, index) => b[verb](token, local.subarray(64 * index, 64 * index + 64), { remoteOffset: 64 * index })
    return Promise.all(Array.from({ length: 1000 }, call))
  }
  local.set(pattern(64_000))
  await each('write')
  local.fill(0)
  await each('read')
  t.true(local.equals(pattern(64_000)))
  // A page for each call would add 48 bytes or more to each, in both directions.
  t.true(b.stats().rails[0].bytesSent < 64_000 + 2000 * 30, `${b.stats().rails[0].bytesSent}`)
})
